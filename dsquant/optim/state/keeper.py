"""The half of an optimizer that keeps its groups and their state. It cannot step."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import torch
from torch.optim.optimizer import ParamsT
from torch.utils._pytree import tree_leaves

from dsquant import config
from dsquant.errors import CheckpointError, ConfigError
from dsquant.fsdp.dtensors import local
from dsquant.fsdp.flat_parameters import is_flattened
from dsquant.kernels import noise, paging
from dsquant.kernels.jobs import Job
from dsquant.kernels.rules import Moment, mean_bits
from dsquant.optim.build import arguments
from dsquant.optim.state import master_weights
from dsquant.optim.state.buffers import Buffers, with_counter_on_host
from dsquant.optim.state.placement import place
from dsquant.optim.state.state_dict import as_floats, notes, pack, shares_memory, unpack
from dsquant.utils import log
from dsquant.utils.names import name_of

Settings = TypeVar("Settings", bound=config.OptimizerSettings)
State = dict[str, Any]


class ParameterInfo(NamedTuple):
    noise_key: int  # sets this parameter's rounding noise apart from the others'
    partitions: int = 1  # the ranks over which ZeRO has cut it


class ParameterName(NamedTuple):
    """For error messages. The search through the groups runs only if one is raised."""

    groups: list[State]
    param: torch.Tensor
    prefix: str = ""

    def __str__(self) -> str:
        if known := name_of(self.param):
            return f"{self.prefix}parameter {known!r}"
        for number, group in enumerate(self.groups):
            for index, param in enumerate(group["params"]):
                if param is self.param:
                    names = group.get("param_names", ())
                    if len(names) == len(group["params"]):
                        return f"{self.prefix}parameter {names[index]!r}"
                    return f"{self.prefix}parameter {index} of group {number}"
        return f"{self.prefix}a parameter"


class StateKeeper(torch.optim.Optimizer, Generic[Settings]):
    """Validates groups, allocates their quantized state, and saves and loads it.

    Steps, engines and commands use only the members that have no underscore.
    """

    _schema: type[Settings]
    _moments: tuple[Moment, ...]  # of every group, unless `moments_of` is overridden
    # Settings that stay as constructed when a state dict has others.
    _not_loaded: ClassVar[tuple[str, ...]] = ("bits", "master_bits")
    _default_bits = 8
    _announced: frozenset[str] = frozenset()
    implied: ClassVar[State] = {}  # by the class: `class AdamW8bit(AdamW, bits=8)`

    def __init_subclass__(cls, **implied: Any) -> None:
        super().__init_subclass__()
        cls.implied = cls.implied | implied

    def __init__(self, params: ParamsT, named: State, others: Mapping[str, Any]) -> None:
        name, bits = type(self).__name__, self._default_bits
        defaults, self.options = arguments.resolve(name, named, others, self.implied, bits)
        self._info: dict[torch.Tensor, ParameterInfo] = {}
        super().__init__(params, self._checked(defaults, name))

    def __getstate__(self) -> State:
        return {**super().__getstate__(), "_identities": self._info, "_options": self.options}

    def __setstate__(self, state: State) -> None:
        if "_identities" in state:  # unpickling; load_state_dict comes here too
            state = dict(state)
            self._info = state.pop("_identities")
            self.options = state.pop("_options", config.OptimizerOptions())
        super().__setstate__(state)

    # Groups

    @classmethod
    def moments_of(cls, group: Mapping[str, Any]) -> tuple[Moment, ...]:
        """What a group with these settings keeps for each of its parameters."""
        return cls._moments

    @property
    def moments(self) -> tuple[Moment, ...]:
        """The moments of the group that keeps the most."""
        kept = map(self.moments_of, self.param_groups)
        return max(kept, key=lambda moments: (len(moments), mean_bits(moments, 4)))

    def settings_of(self, number: int, group: State | None = None) -> Settings:
        """The current settings of group `number`, validated; or of `group` in its place."""
        group = group or self.param_groups[number]
        # A schedule that ends at zero may end a rounding error below it.
        lr = 0.0 if isinstance(group["lr"], float) and -1e-12 < group["lr"] < 0 else group["lr"]
        where = f"{type(self).__name__}, group {number}"
        return config.parse(self._schema, {**group, "lr": lr}, where)

    def each_parameter(self) -> Iterator[tuple[torch.Tensor, Settings]]:
        """Every parameter, with its group's settings."""
        for number, group in enumerate(self.param_groups):
            settings = self.settings_of(number)
            yield from ((param, settings) for param in group["params"])

    def add_param_group(self, param_group: State) -> None:
        """As in PyTorch. A group that is refused is not added."""
        where = f"{type(self).__name__}, group {len(self.param_groups)}"
        super().add_param_group(param_group)
        group = self.param_groups.pop()
        for key in group.keys() & arguments.NOT_OF_GROUPS:
            raise ConfigError(f"{where}: {key} is an argument of the optimizer, not a group's key")
        group.update(self._checked(group, where))
        if not group.get("amsgrad", True) and "amsgrad" not in self.defaults:
            del group["amsgrad"]  # see the end of arguments.resolve
        if len(set(group["params"])) != len(group["params"]):
            raise ConfigError(f"{where}: a parameter is listed twice")
        groups = [*self.param_groups, group]
        for param in group["params"]:
            if param.requires_grad:
                self._check_parameter(param, group, ParameterName(groups, param))
        self._announce_wider_moments(group)
        self.param_groups.append(group)

    def _announce_wider_moments(self, group: State) -> None:
        """Say, once, which moments keep more bits than the group asks for."""
        wider = (m for m in self.moments_of(group) if m.fewest_bits > group["bits"])
        note = " and ".join(f"{moment.name} in {moment.fewest_bits} bits" for moment in wider)
        if note and note not in self._announced:
            self._announced |= {note}
            log.announce(
                f"{type(self).__name__} keeps {note}, as {group['bits']} would be too coarse"
            )

    def _check_parameter(self, param: torch.Tensor, group: State, name: ParameterName) -> None:
        """Refuse at construction what the first step would."""
        place(param, self.moments_of(group), group["bits"], smallest=self.options.min_8bit_size)

    def _checked(self, group: State, where: str) -> State:
        """The group's settings, validated. Keys that schedulers and engines add are ignored."""
        for key in group:
            config.refuse_near_miss(key, self._schema.model_fields, where)
        for key in {"amsgrad", "differentiable"} - self._schema.model_fields.keys():
            if group.get(key):
                raise ConfigError(f"{where}: {key} is not supported")
        settings = config.parse(self._schema, group, where).model_dump(exclude_unset=True)
        # Keep a tensor that was given as lr or betas, since schedulers fill it in place.
        tensors = (key for key in settings if any(map(torch.is_tensor, tree_leaves(group[key]))))
        return settings | {key: group[key] for key in tensors if key in ("lr", "betas")}

    # One parameter's state

    def adopt(self, param: torch.Tensor, position: tuple[int, ...], partitions: int) -> None:
        """Register a flat partition that an engine has put in place of the model's parameters.

        Args:
            param: The partition.
            position: Numbers that no other partition of the job has. They seed its noise.
            partitions: The number of ranks that each hold a part of the same flat tensor.
        """
        self._info[param] = ParameterInfo(noise.digest(*position), partitions)

    def buffers_of(self, param: torch.Tensor, settings: Settings) -> Buffers:
        """What `param`'s state should be under `settings`. Nothing is allocated."""
        # Not at construction: accelerate swaps in the shards later, and must free the originals.
        if param not in self._info:
            for each in (*(p for group in self.param_groups for p in group["params"]), param):
                self._info.setdefault(each, ParameterInfo(noise.digest(len(self._info))))
        moments, (noise_key, partitions) = self.moments_of(vars(settings)), self._info[param]
        placement = place(param, moments, settings.bits, partitions, self.options.min_8bit_size)
        dtype = master_weights.correction_dtype(param, settings.master_bits)
        device = local(param).device
        if self.options.paged and paging.applies_to(device):
            return Buffers(moments, placement, noise_key, dtype, torch.device("cpu"), pinned=True)
        return Buffers(moments, placement, noise_key, dtype, device)

    def job_for(self, param: torch.Tensor, grad: Any, settings: Settings) -> tuple[State, Job]:
        """The state to step, and the kernel's arguments for it and the local gradient `grad`.

        The state is made or converted if need be, but not kept until `set_state` is called.
        """
        buffers, weight = self.buffers_of(param, settings), local(param)
        if not (state := self.state.get(param)):
            self._announce_wider_moments(vars(settings))  # a scheduler may have changed the betas
            state = buffers.new_state(param)
        job = buffers.job(state, weight, grad)
        if job is None:  # a trainer may have parked the state, or moved its counter to the device
            state = with_counter_on_host(state, weight.device)
            job = buffers.job(state, weight, grad)
        if job is None:  # the bits were changed, or the state was assigned from outside
            name = f"the state of {ParameterName(self.param_groups, param)}"
            state = unpack(state, param, buffers, name, type(self).__name__)
            job = buffers.job(state, weight, grad)
            assert job is not None
        return state, job

    def set_state(self, param: torch.Tensor, state: State) -> State:
        """Fill `self.state[param]` in place, since engines hold that dict, and return it."""
        live: State = self.state[param]
        if state is not live:
            live.clear()
            live.update(state)
        return live

    def ensure_state(self, param: torch.Tensor, settings: Settings) -> State:
        """`self.state[param]`, made or converted as the next step would."""
        return self.set_state(param, self.job_for(param, None, settings)[0])

    # State dicts. Hooks pack and unpack them, so that a user's own hooks see the stored form.

    def state_dict(self) -> State:
        """As in PyTorch, with each quantized moment as a dict of plain tensors."""

        def pack_states(_: torch.optim.Optimizer, state_dict: State) -> None:
            states, done = state_dict["state"], set()
            for saved, group in zip(state_dict["param_groups"], self.param_groups, strict=True):
                for key, param in zip(saved["params"], group["params"], strict=True):
                    if key in states and key not in done:
                        done.add(key)  # a parameter may be listed again
                        states[key] = (as_floats if is_flattened(param) else pack)(states[key])

        with self.register_state_dict_post_hook(pack_states, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: State) -> None:
        """Load a copy of the state, in this optimizer's `bits`. A failure changes nothing."""
        states: dict[torch.Tensor, State] = {}

        def unpack_states(_: torch.optim.Optimizer, state_dict: State) -> State:
            try:
                groups = self._loaded_groups(state_dict)
                states.update(self._loaded_states(state_dict["state"], groups))
            except CheckpointError as error:
                if not shares_memory(state_dict, self.state):
                    raise
                raise CheckpointError(
                    f"{error}. This state dict shares the optimizer's memory: if a checkpoint was "
                    "read into it, the state is changed, so load one again before training."
                ) from None
            # PyTorch would cast the moments to each parameter's dtype, so it gets only the rest.
            return {"state": notes(state_dict["state"], groups), "param_groups": groups}

        with (
            self.register_load_state_dict_pre_hook(unpack_states),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(states), True),
        ):
            super().load_state_dict(state_dict)

    def _loaded_groups(self, state_dict: State) -> list[State]:
        if missing := {"state", "param_groups"} - state_dict.keys():
            raise CheckpointError(f"the optimizer's state dict lacks {sorted(missing)}")
        sizes = [len(group["params"]) for group in self.param_groups]
        saved_sizes = [len(group["params"]) for group in state_dict["param_groups"]]
        if sizes != saved_sizes:
            raise CheckpointError(
                f"the state dict has groups of {saved_sizes} parameters, and the optimizer {sizes}"
            )
        groups = []
        for number, saved in enumerate(state_dict["param_groups"]):
            live = self.param_groups[number]
            ours = {key: live[key] for key in self._schema.model_fields if key in live}
            group = ours | {key: saved[key] for key in saved if key not in self._not_loaded}
            try:
                lr = self.settings_of(number, group).lr
                self._checked({**group, "lr": lr}, f"group {number}")
            except ConfigError as error:
                raise CheckpointError(f"the state dict does not fit {error}") from error
            groups.append(group)
        return groups

    @torch.no_grad()
    def _loaded_states(self, saved: State, groups: list[State]) -> dict[torch.Tensor, State]:
        known = {key for group in groups for key in group["params"]}
        if strays := saved.keys() - known - notes(saved, groups).keys():
            raise CheckpointError(f"the state dict has state for {strays}, which is in no group")
        states = {}
        for number, (group, ours) in enumerate(zip(groups, self.param_groups, strict=True)):
            settings = self.settings_of(number, group)
            for key, param in zip(group["params"], ours["params"], strict=True):
                if saved.get(key):
                    buffers, name = self.buffers_of(param, settings), f"the saved parameter {key!r}"
                    states[param] = unpack(saved[key], param, buffers, name, type(self).__name__)
        return states

"""What all dsquant optimizers share: groups, the step, and state dicts."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import torch
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import ParamsT

from dsquant import config, kernels
from dsquant.errors import CheckpointError, ConfigError, DSQuantError, UnsupportedError
from dsquant.kernels import noise
from dsquant.kernels.jobs import Job
from dsquant.kernels.rules import Moment, Rule, Scalars
from dsquant.optim import flattened, moments
from dsquant.optim import state_dict as stored_state
from dsquant.optim.placement import Placement, local, place

Settings = TypeVar("Settings", bound=config.OptimizerSettings)
State = dict[str, Any]


class Identity(NamedTuple):
    noise_key: int
    partitions: int = 1


class QuantizedOptimizer(torch.optim.Optimizer, Generic[Settings]):
    """A subclass names its settings and its moments, and gives each step's coefficients."""

    _schema: type[Settings]
    _moments: ClassVar[tuple[Moment, ...]]
    # Settings that stay as constructed when a state dict has others.
    _not_loaded: ClassVar[tuple[str, ...]] = ("bits",)

    def __init__(self, params: ParamsT, defaults: State, unknown: Mapping[str, Any]) -> None:
        name = type(self).__name__
        for key in unknown:
            raise config.unknown_name("argument", key, defaults.keys() - {key}, name)
        self._identities: dict[torch.Tensor, Identity] = {}
        super().__init__(params, self._checked(defaults, name))

    def _update_rule(self, settings: Settings, step: int) -> tuple[Rule, Scalars]:
        raise NotImplementedError

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_identities": self._identities}

    # Groups

    def add_param_group(self, param_group: State) -> None:
        where = f"{type(self).__name__}, group {len(self.param_groups)}"
        super().add_param_group(param_group)
        group = self.param_groups.pop()
        group.update(self._checked(group, where))
        if len(set(group["params"])) != len(group["params"]):
            raise ConfigError(f"{where}: a parameter is listed twice")
        for index, param in enumerate(group["params"]):
            if param.requires_grad:
                _check_tensor(param, _name_of(group, len(self.param_groups), index))
                place(param, self._moments, group["bits"])
        for param in group["params"]:
            self._identity(param)
        self.param_groups.append(group)

    def _checked(self, group: State, where: str) -> State:
        """The group's settings, validated. Keys that schedulers and engines add are let be."""
        for key in group:
            config.refuse_near_miss(key, self._schema.model_fields, where)
        if group.get("amsgrad"):
            raise ConfigError(f"{where}: amsgrad is not supported")
        settings = config.parse(self._schema, group, where).model_dump()
        # Schedulers fill a tensor in place.
        return {**settings, "lr": group["lr"]} if torch.is_tensor(group["lr"]) else settings

    def _settings(self, group: State, number: int) -> Settings:
        # A schedule that ends at zero may end a rounding error below it.
        lr = 0.0 if isinstance(group["lr"], float) and -1e-12 < group["lr"] < 0 else group["lr"]
        where = f"{type(self).__name__}, group {number}"
        return config.parse(self._schema, {**group, "lr": lr}, where)

    def _identity(self, param: torch.Tensor) -> Identity:
        if param not in self._identities:
            self._identities[param] = Identity(noise.digest(len(self._identities)))
        return self._identities[param]

    def _adopt(self, param: torch.Tensor, position: tuple[int, ...], partitions: int) -> None:
        """For engines, which swap in their own tensors: what tells this one from the others."""
        self._identities[param] = Identity(noise.digest(*position), partitions)

    def _place(self, param: torch.Tensor, bits: int) -> Placement:
        return place(param, self._moments, bits, self._identity(param).partitions)

    # The step

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient. An error leaves all of them as they were."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step()
        return loss

    @torch._disable_dynamo  # the kernels take addresses, which cannot be traced
    @torch.no_grad()
    def _step(self) -> None:
        batches: dict[tuple[Settings, int], list[Job]] = defaultdict(list)
        stepped: dict[torch.Tensor, State] = {}
        for number, group in enumerate(self.param_groups):
            if not group["params"]:
                continue
            settings = self._settings(group, number)
            jobs_by_step: dict[int, list[Job]] = defaultdict(list)
            for index, param in enumerate(group["params"]):
                if param.grad is not None:
                    name = _name_of(group, number, index)
                    stepped[param], job = self._prepare(param, settings.bits, name)
                    jobs_by_step[int(stepped[param]["step"].item()) + 1].append(job)
            for step, jobs in jobs_by_step.items():
                batches[settings, step] += jobs

        for (settings, step), jobs in batches.items():
            kernels.update(
                *self._update_rule(settings, step), noise.digest(settings.seed, step), jobs
            )
        # Autograd must see the write, as it does for any in-place operator.
        torch.autograd.graph.increment_version(list(stepped))
        for param, state in stepped.items():
            self.state[param].update(state)
        if stepped:
            torch._foreach_add_([state["step"] for state in stepped.values()], 1)

    def _prepare(self, param: torch.Tensor, bits: int, name: str) -> tuple[State, Job]:
        """The state to step, and the job that steps it. Nothing is changed yet."""
        weight, grad = local(param), _local_gradient(param, name)
        _check_tensor(weight, name)
        placement, state = self._place(param, bits), self.state.get(param)
        if not state:
            state = {"step": stored_state.step_counter(0)}
            for kind, codec in zip(self._moments, placement.codecs, strict=True):
                state[kind.name] = moments.zeros(param, codec, placement)
        encoded = self._encoded(state, placement, weight.device)
        if encoded is None:  # `bits` was changed, or the state was assigned from outside
            state = self._unpack(state, param, bits, f"the state of {name}")
            encoded = self._encoded(state, placement, weight.device)
            assert encoded is not None
        key = state.get("noise_key", self._identity(param).noise_key)
        job = Job(weight, grad, encoded, key & noise.MASK, placement.origin, placement.row_stride)
        return {**state, "noise_key": key}, job

    def _encoded(self, state: State, placement: Placement, device: torch.device) -> Any:
        encoded = tuple(
            moments.as_encoded(state[kind.name], codec, placement, device)
            if torch.is_tensor(state.get(kind.name))
            else None
            for kind, codec in zip(self._moments, placement.codecs, strict=True)
        )
        return encoded if torch.is_tensor(state.get("step")) and all(encoded) else None

    # State dicts. Hooks pack and unpack them, so that a user's own hooks see the stored form.

    def state_dict(self) -> State:
        """As in PyTorch, with each quantized moment as a dict of plain tensors."""

        def pack(_: torch.optim.Optimizer, state_dict: State) -> None:
            keys = (key for group in state_dict["param_groups"] for key in group["params"])
            params = (param for group in self.param_groups for param in group["params"])
            flat = {key for key, p in zip(keys, params, strict=True) if flattened.is_flattened(p)}
            state_dict["state"] = {
                key: stored_state.as_floats(state) if key in flat else stored_state.pack(state)
                for key, state in state_dict["state"].items()
            }

        with self.register_state_dict_post_hook(pack, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: State) -> None:
        """Load a copy of the state, in this optimizer's `bits`. A failure changes nothing."""
        states: dict[torch.Tensor, State] = {}

        def unpack(_: torch.optim.Optimizer, state_dict: State) -> State:
            try:
                groups = self._loaded_groups(state_dict)
                states.update(self._loaded_states(state_dict["state"], groups))
            except CheckpointError as error:
                if not stored_state.shares_memory(state_dict, self.state):
                    raise
                raise CheckpointError(
                    f"{error}. This state dict shares the optimizer's memory: if a checkpoint was "
                    "read into it, the state is changed, so load one again before training."
                ) from None
            # PyTorch would cast the moments to each parameter's dtype.
            return {"state": {}, "param_groups": groups}

        with (
            self.register_load_state_dict_pre_hook(unpack),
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
            ours = {key: self.param_groups[number][key] for key in self._schema.model_fields}
            group = {**ours, **saved, **{key: ours[key] for key in self._not_loaded}}
            try:
                self._checked({**group, "lr": self._settings(group, number).lr}, f"group {number}")
            except ConfigError as error:
                raise CheckpointError(f"the state dict does not fit {error}") from error
            groups.append(group)
        return groups

    @torch.no_grad()
    def _loaded_states(self, saved: State, groups: list[State]) -> dict[torch.Tensor, State]:
        if strays := saved.keys() - {key for group in groups for key in group["params"]}:
            raise CheckpointError(f"the state dict has state for {strays}, which is in no group")
        states = {}
        for group, ours in zip(groups, self.param_groups, strict=True):
            for key, param in zip(group["params"], ours["params"], strict=True):
                if saved.get(key):
                    name = f"the saved parameter {key!r}"
                    states[param] = self._unpack(saved[key], param, group["bits"], name)
        return states

    def _unpack(self, saved: State, param: torch.Tensor, bits: int, name: str) -> State:
        placement = self._place(param, bits)
        state, converted = stored_state.unpack(saved, param, self._moments, placement, name)
        if flattened.is_flattened(param):  # its state is always stored as floats
            converted = {change for change in converted if change[0] != 32}
        for before, after in converted:
            warnings.warn(
                f"{type(self).__name__} is converting {before}-bit optimizer state to {after} bits",
                stacklevel=1,
            )
        return {"noise_key": self._identity(param).noise_key, **state}


def _name_of(group: State, number: int, index: int) -> str:
    names = group.get("param_names", ())
    if len(names) == len(group["params"]):
        return f"parameter {names[index]!r}"
    return f"parameter {index} of group {number}"


def _check_tensor(tensor: torch.Tensor, name: str) -> None:
    """Kernels write through addresses, so the tensor must be ordinary memory."""
    tensor = local(tensor)
    if tensor.layout != torch.strided:
        problem = f"is sparse ({tensor.layout}); for an Embedding, use sparse=False"
    elif tensor.dtype not in kernels.WEIGHT_DTYPES:
        problem = f"is {tensor.dtype}; float32, bfloat16 and float16 are supported"
    elif type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        problem = f"is a {type(tensor).__name__}; plain tensors and DTensors are supported"
    else:
        return
    raise UnsupportedError(f"{name} {problem}")


def _local_gradient(param: torch.Tensor, name: str) -> torch.Tensor:
    grad = param.grad
    assert grad is not None
    if isinstance(grad, DTensor) and isinstance(param, DTensor):
        if grad.placements != param.placements:  # a partial sum, under sequence parallelism
            grad = grad.redistribute(placements=param.placements)
        grad = grad._local_tensor
        grad = grad.wait() if hasattr(grad, "wait") else grad
    _check_tensor(grad, f"the gradient of {name}")
    weight = local(param)
    if (grad.shape, grad.device) != (weight.shape, weight.device):
        raise DSQuantError(
            f"{name} is {tuple(weight.shape)} on {weight.device}, and its gradient "
            f"{tuple(grad.shape)} on {grad.device}"
        )
    return grad.resolve_neg()

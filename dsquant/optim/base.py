"""What all dsquant optimizers share: groups, the step, and state dicts."""

import functools
import operator
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import torch
from torch.optim.optimizer import ParamsT
from torch.utils._pytree import tree_leaves

from dsquant import config, kernels
from dsquant.errors import CheckpointError, ConfigError, DSQuantError
from dsquant.fsdp import flat_parameters
from dsquant.kernels import noise, paging
from dsquant.kernels.jobs import Job
from dsquant.kernels.rules import Moment, Rule, Scalars
from dsquant.optim.build import arguments
from dsquant.optim.state import fp32_weights, master_weights
from dsquant.optim.state import state_dict as stored_state
from dsquant.optim.state.placement import Home, local, place
from dsquant.optim.state.storage import Storage, with_counter_on_host
from dsquant.optim.step import checks, in_backward
from dsquant.optim.step.copy_back import CopyBack
from dsquant.optim.step.launch_cache import Replay, run_jobs

Settings = TypeVar("Settings", bound=config.OptimizerSettings)
State = dict[str, Any]


class Identity(NamedTuple):
    noise_key: int
    partitions: int = 1


class QuantizedOptimizer(torch.optim.Optimizer, Generic[Settings]):
    """A subclass names its settings and its moments, and gives each step's coefficients.

    Every one takes the options `seed`, `maximize`, `master_bits`, `paged`, `gradient_release` and
    `min_8bit_size`.
    """

    _schema: type[Settings]
    _moments: tuple[Moment, ...]  # of the group that keeps the most
    # Settings that stay as constructed when a state dict has others.
    _not_loaded: ClassVar[tuple[str, ...]] = ("bits", "master_bits")
    _default_bits: ClassVar[int] = 8
    _implied: ClassVar[dict[str, Any]] = {}
    _options = config.OptimizerOptions()  # also for optimizers that were pickled without any
    _copy_back: CopyBack | None = None  # set by an engine, for the length of one step

    def __init_subclass__(cls, **implied: Any) -> None:
        super().__init_subclass__()
        cls._implied = cls._implied | implied

    def __init__(self, params: ParamsT, defaults: State, given: Mapping[str, Any]) -> None:
        name = type(self).__name__
        defaults, self._options = arguments.resolve(
            name, defaults, given, self._implied, self._default_bits
        )
        self._identities: dict[torch.Tensor, Identity] = {}
        self._start_afresh()
        super().__init__(params, self._checked(defaults, name))

    def _start_afresh(self) -> None:
        """What cannot be pickled."""
        self._replays: dict[tuple[Any, ...], Replay] = {}
        self._release = in_backward.Release(self) if self._options.gradient_release else None

    def _update_rule(self, settings: Settings, step: int) -> tuple[Rule, Scalars]:
        raise NotImplementedError

    @classmethod
    def _moments_of(cls, group: Mapping[str, Any]) -> tuple[Moment, ...]:
        return cls._moments

    def __getstate__(self) -> dict[str, Any]:
        return {
            **super().__getstate__(),
            "_identities": self._identities,
            "_options": self._options,
        }

    def __setstate__(self, state: State) -> None:
        super().__setstate__(state)
        if "_identities" in state:  # unpickled, since loading a state dict comes here too
            self._start_afresh()
            for number, group in enumerate(self.param_groups if self._release else ()):
                self._release.watch(number, group["params"])  # type: ignore[union-attr]

    # Groups

    def add_param_group(self, param_group: State) -> None:
        where = f"{type(self).__name__}, group {len(self.param_groups)}"
        super().add_param_group(param_group)
        group = self.param_groups.pop()
        for key in group.keys() & arguments.NOT_OF_GROUPS:
            raise ConfigError(f"{where}: {key} is an argument of the optimizer, not a group's key")
        group.update(self._checked(group, where))
        if not group.get("amsgrad", True) and "amsgrad" not in self.defaults:
            del group["amsgrad"]  # see options.without_idle_keys
        kinds = self._moments_of(group)
        if len(set(group["params"])) != len(group["params"]):
            raise ConfigError(f"{where}: a parameter is listed twice")
        for index, param in enumerate(group["params"]):
            if param.requires_grad:
                name = checks.name_of(group, len(self.param_groups), index)
                checks.check_tensor(param, name)
                place(param, kinds, group["bits"], smallest=self._options.min_8bit_size)
                if self._release:
                    in_backward.check(param, name)
        if self._release:
            self._release.watch(len(self.param_groups), group["params"])
        self.param_groups.append(group)
        in_backward.take_over(group["params"], self._release)

    def _checked(self, group: State, where: str) -> State:
        """The group's settings, validated. Keys that schedulers and engines add are let be."""
        for key in group:
            config.refuse_near_miss(key, self._schema.model_fields, where)
        for key in {"amsgrad", "differentiable"} - self._schema.model_fields.keys():
            if group.get(key):
                raise ConfigError(f"{where}: {key} is not supported")
        settings = config.parse(self._schema, group, where).model_dump(exclude_unset=True)
        # Schedulers fill a tensor in place.
        tensors = (key for key in settings if any(map(torch.is_tensor, tree_leaves(group[key]))))
        return settings | {key: group[key] for key in tensors if key in ("lr", "betas")}

    def _settings(self, group: State, number: int) -> Settings:
        # A schedule that ends at zero may end a rounding error below it.
        lr = 0.0 if isinstance(group["lr"], float) and -1e-12 < group["lr"] < 0 else group["lr"]
        where = f"{type(self).__name__}, group {number}"
        return config.parse(self._schema, {**group, "lr": lr}, where)

    def _identity(self, param: torch.Tensor) -> Identity:
        """Given at first use, since accelerate swaps in the shards and must free the originals."""
        if param not in self._identities:
            for each in (*(p for group in self.param_groups for p in group["params"]), param):
                self._identities.setdefault(each, Identity(noise.digest(len(self._identities))))
        return self._identities[param]

    def _adopt(self, param: torch.Tensor, position: tuple[int, ...], partitions: int) -> None:
        """For engines, which swap in their own tensors: what tells this one from the others."""
        self._identities[param] = Identity(noise.digest(*position), partitions)

    def _storage(self, param: torch.Tensor, settings: Settings) -> Storage:
        home = Home(local(param).device)
        if self._options.paged and paging.applies_to(home.device):
            home = Home(torch.device("cpu"), pinned=True)
        dtype = master_weights.correction_dtype(param, settings.master_bits)
        kinds, partitions = self._moments_of(vars(settings)), self._identity(param).partitions
        placement = place(param, kinds, settings.bits, partitions, self._options.min_8bit_size)
        return Storage(kinds, placement, home, dtype)

    def _each_parameter(self) -> Iterator[tuple[torch.Tensor, Settings]]:
        for number, group in enumerate(self.param_groups):
            settings = self._settings(group, number)
            yield from ((param, settings) for param in group["params"])

    # The step

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient. A refusal leaves all of them as they were."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if self._release:
            self._release.finish()
        batches: dict[Settings, list[torch.Tensor]] = defaultdict(list)
        for number, group in enumerate(self.param_groups):
            if group["params"]:
                batches[self._settings(group, number)] += group["params"]
        self._update(batches)
        return loss

    @torch._disable_dynamo  # the kernels take addresses, which cannot be traced
    @torch.no_grad()
    def _update(self, batches: Mapping[Settings, list[torch.Tensor]]) -> None:
        checks.refuse_graph_capture()
        runs, stepped = [], []
        for settings, params in batches.items():
            grads = list(map(operator.attrgetter("grad"), params))
            if any(map(operator.is_, grads, [None] * len(grads))):
                params = [param for param in params if param.grad is not None]
                grads = [param.grad for param in params]
            if params:
                runs.append(self._plan(settings, params, grads))
                stepped += params
        try:
            for run in runs:
                run()
        except Exception as error:  # under its own type, running out of memory would be retried
            raise DSQuantError(
                f"the step failed part-way, with {type(error).__name__}: {error}. Some weights "
                "may be a step ahead of the others, so go on from a checkpoint."
            ) from error
        # Autograd must see the write, as it does for any in-place operator.
        torch.autograd.graph.increment_version(stepped)

    def _coefficients(self, settings: Settings, step: int) -> tuple[Scalars, int]:
        return self._update_rule(settings, step)[1], noise.digest(settings.seed, step)

    def _plan(
        self, settings: Settings, params: list[torch.Tensor], grads: list[Any]
    ) -> Callable[[], None]:
        """Check everything, change nothing, and return what updates `params`."""
        rule, backend = (
            self._update_rule(settings, 1)[0],
            kernels.backend_for(local(params[0]).device),
        )
        key = (id(params[0]), rule.name, settings.bits, settings.master_bits, backend)
        replay, coefficients = (
            self._replays.get(key),
            functools.partial(self._coefficients, settings),
        )
        copy_back, live_states = self._copy_back, list(map(self.state.get, params))
        if replay and not copy_back and replay.prepare(params, grads, live_states):
            return lambda: replay.run(coefficients)

        states, jobs = zip(*(self._prepare(param, settings) for param in params), strict=True)

        def run() -> None:
            steps = [int(state["step"].item()) + 1 for state in states]
            launches = None
            if copy_back:
                copy_back.run(rule, coefficients, jobs, steps)
            else:
                launches = run_jobs(rule, coefficients, jobs, steps, self._options.paged)
            torch._foreach_add_([state["step"] for state in states], 1)
            live = list(map(self._install, params, states))
            self._replays.pop(key, None)
            if launches and all(job.grad is local(g) for job, g in zip(jobs, grads, strict=True)):
                self._replays[key] = Replay(params, live, launches)

        return run

    def _prepare(self, param: torch.Tensor, settings: Settings) -> tuple[State, Job]:
        """The state to step, and the job that steps it. Nothing is changed yet."""
        name = checks.Name(self.param_groups, param)
        grad = checks.local_gradient(param, name)
        checks.check_tensor(param, name)
        return self._fitted(param, settings, grad)

    def _fitted(self, param: torch.Tensor, settings: Settings, grad: Any) -> tuple[State, Job]:
        storage = self._storage(param, settings)
        state = self.state.get(param) or storage.new_state(param, self._identity(param).noise_key)
        job = storage.job(state, local(param), grad)
        if job is None:  # a trainer may have parked the state, or moved its counter to the device
            state = with_counter_on_host(state, local(param).device)
            job = storage.job(state, local(param), grad)
        if job is None:  # the bits were changed, or the state was assigned from outside
            name = f"the state of {checks.Name(self.param_groups, param)}"
            state = self._unpack(state, param, storage, name)
            job = storage.job(state, local(param), grad)
            assert job is not None
        return state, job

    def _current_state(self, param: torch.Tensor, settings: Settings) -> State:
        """The live state, made or converted as the next step would."""
        return self._install(param, self._fitted(param, settings, None)[0])

    def _install(self, param: torch.Tensor, state: State) -> State:
        live: State = self.state[param]
        if state is not live:
            live.clear()
            live.update(state)
        return live

    # Master weights

    def fp32_state_dict(self, model: torch.nn.Module) -> State:
        """`model.state_dict()`, with this optimizer's parameters as float32 master weights."""
        return fp32_weights.export(self, model)

    def load_fp32_state_dict(self, model: torch.nn.Module, state_dict: Mapping[str, Any]) -> None:
        """`model.load_state_dict()`, keeping as much of each weight as `master_bits` can."""
        fp32_weights.load(self, model, state_dict)

    # State dicts. Hooks pack and unpack them, so that a user's own hooks see the stored form.

    def state_dict(self) -> State:
        """As in PyTorch, with each quantized moment as a dict of plain tensors."""

        def pack(_: torch.optim.Optimizer, state_dict: State) -> None:
            keys = (key for group in state_dict["param_groups"] for key in group["params"])
            params = (param for group in self.param_groups for param in group["params"])
            flat = {
                key for key, p in zip(keys, params, strict=True) if flat_parameters.is_flattened(p)
            }
            state_dict["state"] |= {
                key: stored_state.as_floats(state) if key in flat else stored_state.pack(state)
                for key, state in state_dict["state"].items()
                if isinstance(state, Mapping)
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
            # PyTorch would cast the moments to each parameter's dtype, so it gets only the rest.
            return {
                "state": stored_state.notes(state_dict["state"], groups),
                "param_groups": groups,
            }

        with (
            self.register_load_state_dict_pre_hook(unpack),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(states), True),
        ):
            super().load_state_dict(state_dict)
        self._replays.clear()  # those of paged state hold the old state's memory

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
                self._checked({**group, "lr": self._settings(group, number).lr}, f"group {number}")
            except ConfigError as error:
                raise CheckpointError(f"the state dict does not fit {error}") from error
            groups.append(group)
        return groups

    @torch.no_grad()
    def _loaded_states(self, saved: State, groups: list[State]) -> dict[torch.Tensor, State]:
        known = {key for group in groups for key in group["params"]}
        if strays := saved.keys() - known - stored_state.notes(saved, groups).keys():
            raise CheckpointError(f"the state dict has state for {strays}, which is in no group")
        states = {}
        for number, (group, ours) in enumerate(zip(groups, self.param_groups, strict=True)):
            settings = self._settings(group, number)
            for key, param in zip(group["params"], ours["params"], strict=True):
                if saved.get(key):
                    storage, name = self._storage(param, settings), f"the saved parameter {key!r}"
                    states[param] = self._unpack(saved[key], param, storage, name)
        return states

    def _unpack(
        self, saved: State, param: torch.Tensor, storage: Storage, name: str, key: int | None = None
    ) -> State:
        """`key` is the noise key for state that has none, if `param` only stands in for ours."""
        state, converted = stored_state.unpack(saved, param, storage, name)
        for change in converted:
            warnings.warn(f"{type(self).__name__} is converting {change}", stacklevel=1)
        return {"noise_key": self._identity(param).noise_key if key is None else key, **state}

"""Wrapping DeepSpeed's functions, a feature at a time, when a job first uses that feature."""

import contextlib
import functools
import importlib
import inspect
import pkgutil
import re
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import deepspeed

from dsquant.errors import UnsupportedError
from dsquant.import_hooks.deepspeed import Method, wrap

__all__ = ["Method", "Patches", "install", "install_if_possible", "overriding"]
Wrapper = TypeVar("Wrapper", bound=Method)

_ENGINE = ("optimizer.hooks:PATCHES", "checkpoints.save_and_load:PATCHES")
_MODULES = "partitions", "quantized_init", "weight_hooks", "frozen"
_WEIGHTS = *_ENGINE, "jobs:LINEAR", *(f"weights.{name}:PATCHES" for name in _MODULES)
# Each feature's patches, in this package. Later ones wrap earlier ones.
FEATURES = {
    "the engine's set-up and checkpoints": _ENGINE,
    "ZeRO": (
        "optimizer.master_weights:PATCHES",
        "optimizer.parking:ENTRY",
        "optimizer.unused_gradients:PATCHES",
    ),
    "tensor, pipeline and expert parallelism": ("parallel.flat_tensors:PATCHES",),
    "fp16 without ZeRO": ("optimizer.loss_scale:PATCHES",),
    "Muon": ("optimizer.muon:PATCHES",),
    "offload, and bf16 master weights": ("optimizer.host_gradients:PATCHES",),
    "offload_states()": ("optimizer.parking:PATCHES",),
    "the one-pass offloaded step": ("optimizer.copy_back:PATCHES",),
    "the optimizer's state with NVMe": ("nvme.optimizer_offload:PATCHES",),
    "offload_optimizer to NVMe": ("nvme.swap_folders:PATCHES",),
    # The weights' patches also size the swapper's buffers, and save frozen weights from its files.
    "offload_param to NVMe": ("nvme.parameter_swapper:PATCHES", *_WEIGHTS),
    "quantized weights": _WEIGHTS,
    "quantized weights beside ZeRO-3": ("jobs:LINEAR",),
    "ZeRO-3 over gloo": ("compat:PATCHES",),
    "post_init_quant": ("jobs:POST_INIT",),
}
_SWAP = "deepspeed.runtime.swap_tensor"
# Short names for what is wrapped most.
OWNERS = {
    "Engine": "deepspeed.runtime.engine.DeepSpeedEngine",
    "Stages1And2": "deepspeed.runtime.zero.stage_1_and_2.DeepSpeedZeroOptimizer",
    "BF16_Optimizer": "deepspeed.runtime.bf16_optimizer.BF16_Optimizer",
    "Stage3": "deepspeed.runtime.zero.stage3.DeepSpeedZeroOptimizer_Stage3",
    "stage3": "deepspeed.runtime.zero.stage3",
    "Init": "deepspeed.runtime.zero.partition_parameters.Init",
    "partition_parameters": "deepspeed.runtime.zero.partition_parameters",
    "OptimizerSwapper": f"{_SWAP}.partitioned_optimizer_swapper.PartitionedOptimizerSwapper",
    "ParameterSwapper": f"{_SWAP}.partitioned_param_swapper.AsyncPartitionedParameterSwapper",
}


class Patches:
    """A module's wrappers of DeepSpeed's functions.

    Args:
        when: Gets a call's first argument. If it returns false, the wrapper is passed over.
        needs: For each class, the other names that the module uses, separated by spaces.
    """

    def __init__(self, when: Method | None = None, needs: dict[str, str] | None = None) -> None:
        self._when, self._needs = when, needs or {}
        self._pending: list[tuple[str, Method, Method | None]] = []

    def wraps(
        self, *targets: str, when: Method | None = None, exists: bool = True
    ) -> Callable[[Wrapper], Wrapper]:
        """Decorates wrapper(original, ...), whose arguments have the names of the target's."""

        def add(wrapper: Wrapper) -> Wrapper:
            self._pending += [(target, wrapper, when or self._when) for target in targets if exists]
            return wrapper

        return add

    def problems(self) -> Iterator[str]:
        for target, wrapper, _ in self._pending:
            if not (original := getattr(*_split(target), None)):
                yield f"there is no {_full_name(target)}"
            elif not _takes_arguments_of(wrapper, getattr(original, "fget", original)):
                yield f"{_full_name(target)} now takes {inspect.signature(original)}"
        for short_name, names in self._needs.items():
            owner = pkgutil.resolve_name(OWNERS.get(short_name, short_name))
            source = inspect.getsource(importlib.import_module(owner.__module__))
            for name in names.split():  # an instance's attribute shows only in the source
                if not hasattr(owner, name) and not re.search(rf"self\.{name}\b(?!\()", source):
                    yield f"there is no {owner.__name__}.{name}"

    def install(self) -> None:
        for target, wrapper, when in self._pending:
            _wrap(*_split(target), functools.partial(_call_if, when, wrapper) if when else wrapper)
        self._pending.clear()


@functools.cache
def install(feature: str) -> None:
    """All of a feature's patches, or none and an error that says what DeepSpeed has changed."""
    try:
        parts = [pkgutil.resolve_name(f"dsquant.deepspeed.{name}") for name in FEATURES[feature]]
        problems = [problem for part in parts for problem in part.problems()]
    except (ImportError, AttributeError) as error:
        problems = [str(error)]
    if problems:
        raise UnsupportedError(
            f"dsquant cannot support {feature} on DeepSpeed {deepspeed.__version__}: "
            f"{'; '.join(problems)}. Upgrade dsquant, or install an older DeepSpeed."
        )
    for part in parts:
        part.install()


def install_if_possible(feature: str) -> None:
    with contextlib.suppress(UnsupportedError):
        install(feature)


@contextlib.contextmanager
def overriding(instance: Any, **attributes: Any) -> Iterator[None]:
    """Replace attributes or methods of one object, for the length of the block."""
    before = {name: vars(instance)[name] for name in attributes if name in vars(instance)}
    vars(instance).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del vars(instance)[name]
        vars(instance).update(before)


def _full_name(target: str) -> str:
    owner, _, name = target.rpartition(".")
    return f"{OWNERS.get(owner, owner)}.{name}"


def _split(target: str) -> tuple[Any, str]:
    owner, _, name = _full_name(target).rpartition(".")
    return pkgutil.resolve_name(owner), name


def _wrap(owner: Any, name: str, wrapper: Method) -> None:
    """Of a property, the getter is wrapped."""
    if isinstance(original := getattr(owner, name), property):
        setattr(owner, name, original.getter(functools.partial(wrapper, original.fget)))
    else:
        wrap(owner, name, wrapper)


def _call_if(when: Method, wrapper: Method, original: Method, *args: Any, **kwargs: Any) -> Any:
    return wrapper(original, *args, **kwargs) if when(args[0]) else original(*args, **kwargs)


def _takes_arguments_of(wrapper: Method, original: Method) -> bool:
    """With each argument under the same name, apart from the first, which may be `self`."""
    if inspect.isbuiltin(original):  # as torch 2.14's Function.apply, which shows no signature
        return True
    theirs = inspect.signature(original).parameters.values()
    if any(each.kind is each.VAR_POSITIONAL for each in theirs):  # a decorator hides them
        return True
    names = [each.name for each in theirs if each.kind is each.POSITIONAL_OR_KEYWORD]
    keywords = {each.name: each.name for each in theirs if each.kind is each.KEYWORD_ONLY}
    try:
        bound = inspect.signature(wrapper).bind(original, *names, **keywords).arguments
    except TypeError:
        return False
    return all(ours == name for ours, name in list(bound.items())[2:] if isinstance(name, str))

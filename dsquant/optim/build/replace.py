"""Turning the optimizer that a job has into the dsquant optimizer with the same update.

The object changes its class in place, because schedulers, hooks and the script hold references to
it that we cannot reach.
"""

import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from pydantic import BaseModel, ConfigDict

from dsquant import config
from dsquant.errors import ConfigError, UnsupportedError
from dsquant.optim import groups
from dsquant.optim.adam import Adam, AdamW
from dsquant.optim.base import QuantizedOptimizer
from dsquant.optim.build import registry
from dsquant.optim.build.arguments import WITHOUT_EFFECT
from dsquant.optim.muon import Muon
from dsquant.optim.sgd import SGD
from dsquant.utils import names

Group = dict[str, Any]

# These choose how the same update is computed or stored.
_WITHOUT_EFFECT = (*WITHOUT_EFFECT, "set_grad_none", "fp32_optimizer_states")
_FIXED = {"bias_correction": True, "differentiable": False}


class OptimizerBlock(BaseModel):
    """The "optimizer" of a "dsquant" block. What it leaves out stays as the optimizer has it."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    bits: config.Bits = 8
    master_bits: config.MasterBits = 16
    seed: config.Integer = 0
    paged: bool = False
    min_8bit_size: config.Integer = config.SMALLEST_QUANTIZED
    float32: str | list[str] = []
    no_decay_split: bool = True

    @property
    def arguments(self) -> dict[str, Any]:
        """The keywords for the optimizer's constructor, as far as the block states them."""
        return self.model_dump(exclude_unset=True, exclude={"float32", "no_decay_split"})


class Counterpart(NamedTuple):
    """Our class for another's optimizer, and the settings that it has outside its groups."""

    cls: type[QuantizedOptimizer[Any]]
    settings: Mapping[str, Any] = {}


Counterparts = Mapping[type, Callable[[Any], Counterpart]]

# By exact class, since a subclass may have another update.
OF_TORCH: Counterparts = {
    torch.optim.Adam: lambda _: Counterpart(Adam),
    torch.optim.AdamW: lambda _: Counterpart(AdamW),
    torch.optim.SGD: lambda _: Counterpart(SGD),
    torch.optim.Muon: lambda _: Counterpart(Muon, {"use_muon": True}),
}


def read_block(values: Mapping[str, Any], where: str) -> OptimizerBlock:
    for key in values.keys() & {"type", "params", "lr", "betas", "eps", "weight_decay"}:
        raise ConfigError(f"{where}: {key} belongs to the optimizer that is to be quantized")
    request = config.parse(OptimizerBlock, values, where)
    config.parse(config.OptimizerOptions, request.arguments, where)
    return request


def is_asked_for(deepspeed_config: Mapping[str, Any]) -> bool:
    """Whether the config has a "dsquant" block, or names one of our optimizers."""
    optimizer = deepspeed_config.get("optimizer")
    name = optimizer.get("type") if isinstance(optimizer, Mapping) else None
    return "dsquant" in deepspeed_config or registry.is_ours(name)


def with_bits(deepspeed_config: Mapping[str, Any], bits: int) -> dict[str, Any]:
    """A copy whose "dsquant" block asks for these bits."""
    block = deepspeed_config.get("dsquant", {})
    if isinstance(block, Mapping) and isinstance(given := block.get("optimizer", {}), Mapping):
        block = {**block, "optimizer": {**given, "bits": bits}}  # else validation will object
    return {**deepspeed_config, "dsquant": block}


def common_settings(theirs: Mapping[str, Any], where: str) -> Group:
    """Another optimizer's settings, without those that do not apply to ours."""
    for key, only in _FIXED.items():
        if bool(theirs.get(key, only)) != only:
            raise UnsupportedError(
                f"dsquant cannot replace {where} with {key}={theirs[key]!r}. "
                f"Set it to {only}, or leave this optimizer unquantized."
            )
    return {key: theirs[key] for key in theirs if key not in (*_WITHOUT_EFFECT, *_FIXED)}


def require_known(kind: type, known: Counterparts = OF_TORCH) -> None:
    if kind not in known:
        base = next((base.__name__ for base in kind.__mro__ if base in known), None)
        raise UnsupportedError(
            f"dsquant cannot replace {kind.__module__}.{kind.__qualname__}"
            + (f", a subclass of {base} that may update otherwise" if base else "")
            + ". It can replace PyTorch's Adam, AdamW, SGD and Muon (Trainer's optim=adamw_torch)"
            + (", and DeepSpeed's Adam, Lion and Muon." if len(known) > len(OF_TORCH) else ".")
        )


def require_momentum(optimizer: QuantizedOptimizer[Any]) -> None:
    if isinstance(optimizer, SGD) and not any(g["momentum"] for g in optimizer.param_groups):
        raise UnsupportedError("SGD without momentum has no state for dsquant to quantize")


def check(
    optimizer: torch.optim.Optimizer, request: OptimizerBlock, known: Counterparts = OF_TORCH
) -> None:
    """Make those checks of `quantize` that need no model."""
    if not isinstance(optimizer, QuantizedOptimizer):
        _counterpart(optimizer, request, known)
        return
    for key, value in request.arguments.items():
        if optimizer.implied.get(key, value) != value:
            raise ConfigError(
                f"{type(optimizer).__name__} has {key}={optimizer.implied[key]}, and dsquant is "
                f"asked for {value}. Remove one of the two."
            )


def quantize(
    optimizer: torch.optim.Optimizer,
    request: OptimizerBlock,
    model: torch.nn.Module | None = None,
    known: Counterparts = OF_TORCH,
    scheduled: bool = False,
) -> None:
    """Make `optimizer` a dsquant optimizer, in place. A refusal changes nothing.

    `model` is needed for `request.float32`, and `known` has the classes that can be replaced.
    `scheduled` says that a scheduler drives the groups, though it has set no "initial_lr".
    """
    names.remember(() if model is None else model.named_parameters())
    check(optimizer, request, known)
    wide = _float32_parameters(optimizer, request, model, scheduled)
    if isinstance(optimizer, QuantizedOptimizer):
        _apply(optimizer, request)
    else:
        _become(optimizer, _counterpart(optimizer, request, known))
    _keep_in_float32(optimizer, wide)


def _counterpart(
    optimizer: torch.optim.Optimizer, request: OptimizerBlock, known: Counterparts
) -> QuantizedOptimizer[Any]:
    """A new dsquant optimizer with the same update, on copies of the groups."""
    kind = type(optimizer)
    name = kind.__name__
    require_known(kind, known)
    if "step" in vars(optimizer) and getattr(optimizer.step, "__wrapped__", None) is not kind.step:
        raise UnsupportedError(
            f"the step of this {name} was replaced by another function, which dsquant cannot keep. "
            "Use register_step_pre_hook and register_step_post_hook instead."
        )
    if any(optimizer.state.values()):
        raise ConfigError(
            f"this {name} already has state, which dsquant would drop. Pass a new one, and load "
            "the checkpoint afterwards; its state is then quantized."
        )
    cls, outside = known[kind](optimizer)
    defaults = common_settings(optimizer.defaults, name) | dict(outside)
    if cls is AdamW:
        defaults.pop("decoupled_weight_decay", None)
    copies = [common_settings(group, name) | dict(outside) for group in optimizer.param_groups]
    replacement = cls(copies, **defaults | request.arguments)
    require_momentum(replacement)
    return replacement


def _become(optimizer: torch.optim.Optimizer, replacement: QuantizedOptimizer[Any]) -> None:
    for group, ours in zip(optimizer.param_groups, replacement.param_groups, strict=True):
        params = group["params"]
        group.clear()
        group.update(ours, params=params)
    optimizer.defaults = replacement.defaults
    optimizer.__class__ = type(replacement)
    attributes = vars(optimizer)
    attributes.pop("_step_supports_amp_scaling", None)  # GradScaler would not unscale for us
    attributes.update({key: v for key, v in vars(replacement).items() if key not in attributes})
    if "step" in attributes:
        attributes["step"] = _step_that_schedulers_see(optimizer)


def _step_that_schedulers_see(optimizer: torch.optim.Optimizer) -> Callable[..., Any]:
    """A PyTorch scheduler wraps the step of the old class, and warns if its wrapper is gone."""
    reference, step = weakref.ref(optimizer), type(optimizer).step

    @functools.wraps(step)
    def watched(*args: Any, **kwargs: Any) -> Any:
        alive: Any = reference()
        alive._opt_called = True
        return step(alive, *args, **kwargs)

    watched._wrapped_by_lr_sched = True  # type: ignore[attr-defined]
    return watched


def _apply(optimizer: QuantizedOptimizer[Any], request: OptimizerBlock) -> None:
    """Change the settings of one of ours. A group that overrides the default keeps its value."""
    arguments = request.arguments
    whole = {key: arguments.pop(key) for key in arguments.keys() & vars(optimizer.options).keys()}
    optimizer.options = optimizer.options.model_copy(update=whole)
    for key, value in arguments.items():
        before = optimizer.defaults.get(key, OptimizerBlock.model_fields[key].default)
        if value != before:
            for group in (*optimizer.param_groups, optimizer.defaults):
                if group.get(key, before) == before:
                    group[key] = value


def _float32_parameters(
    optimizer: torch.optim.Optimizer,
    request: OptimizerBlock,
    model: torch.nn.Module | None,
    scheduled: bool,
) -> set[torch.Tensor]:
    if not request.float32:
        return set()
    if model is None:
        raise ConfigError("float32 names modules, so it needs the model")
    wide = groups.matching_parameters(model, request.float32, "float32")
    for group in optimizer.param_groups:
        splits = len({param in wide for param in group["params"]}) > 1
        if splits and (scheduled or "initial_lr" in group):
            raise ConfigError(
                "float32 needs a further parameter group, which the optimizer's scheduler would "
                'not drive. Give those parameters a group of their own, with "bits": 32.'
            )
    return wide


def _keep_in_float32(optimizer: torch.optim.Optimizer, wide: set[torch.Tensor]) -> None:
    """New groups go last, so that the others keep their numbers."""
    for group in list(optimizer.param_groups):
        moves = [param in wide for param in group["params"]]
        if any(moves) and all(moves):
            group["bits"] = 32
        elif any(moves) and group["bits"] != 32:
            moved = {**group, "bits": 32}
            for key in group.keys() & {"params", "param_names"}:
                entries = list(zip(group[key], moves, strict=True))
                moved[key] = [entry for entry, move in entries if move]
                group[key] = [entry for entry, move in entries if not move]
            optimizer.param_groups.append(moved)

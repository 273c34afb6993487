"""Having ZeRO put each kind of parameter into flat tensors of its own."""

import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from dsquant.deepspeed import compat, internals
from dsquant.deepspeed.parallel import replicas
from dsquant.deepspeed.parallel.replicas import Kind
from dsquant.deepspeed.parallel.split_optimizer import Group, SplitOptimizer
from dsquant.deepspeed.patching import Method, Patches, overriding
from dsquant.errors import UnsupportedError
from dsquant.optim.base import QuantizedOptimizer
from dsquant.utils.ranks import gather_objects

Kinds = Mapping[torch.Tensor, Kind]

_MOST_GROUPS: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # on any rank
_ABSENT = Kind(replicated=False, tied="", experts="")  # of a parameter outside the model

PATCHES = Patches(
    when=lambda engine: (
        isinstance(engine.basic_optimizer, QuantizedOptimizer) and internals.is_parallel(engine)
    ),
    needs={
        "Engine": "mp_world_size has_moe_layers param_names _get_zero_param_shapes",
        "Stages1And2": "bit16_groups params_in_partition averaged_gradients is_moe_param_group",
    },
)


def _is_given_kinds(zero: Any) -> bool:
    return hasattr(zero.optimizer, "kinds_to_flatten")


def _is_split(zero: Any) -> bool:
    return type(getattr(zero, "optimizer", None)) is SplitOptimizer


@PATCHES.wraps("Engine._do_optimizer_sanity_check")
def _check(original: Method, engine: Any, basic_optimizer: Any) -> Any:
    """The first moment at which both the sharded model and the optimizer exist."""
    autocasts = internals.autocasts_to_float16(engine)
    if autocasts and engine.zero_optimization() and engine.mp_world_size > 1:
        raise UnsupportedError(
            "with torch_autocast in float16, a rank may skip a step that the others take, and "
            'replicated parameters would drift apart. Use bfloat16 there, or "fp16": '
            '{"enabled": true}.'
        )
    compat.refuse_replaced_experts(engine, basic_optimizer)
    replicas.check(engine, basic_optimizer)
    return original(engine, basic_optimizer)


@PATCHES.wraps("Engine._configure_zero_optimizer", "Engine._configure_bf16_optimizer")
def _flatten_by_kind(original: Method, engine: Any, optimizer: Any) -> Any:
    """ZeRO would put shards, replicas and tied weights into the same blocks."""
    kinds = replicas.kinds(engine)
    if engine.zero_optimization_partition_weights():
        if engine.mp_world_size == 1:  # stage 3 separates the experts itself
            return original(engine, optimizer)
        with overriding(optimizer, kinds_to_flatten=kinds):
            return original(engine, optimizer)
    parts = [_parts(group, kinds) for group in optimizer.param_groups]
    split = SplitOptimizer(optimizer, parts)
    zero = original(engine, split)
    split.hand_over_masters()
    _MOST_GROUPS[zero] = max(gather_objects(len(split.param_groups), near=engine.device))
    return zero


def _by_kind(params: Iterable[torch.Tensor], kinds: Kinds) -> dict[Kind, list[torch.Tensor]]:
    members: dict[Kind, list[torch.Tensor]] = {}
    for param in params:
        members.setdefault(kinds.get(param, _ABSENT), []).append(param)
    return dict(sorted(members.items(), key=lambda item: item[0]))


def _parts(group: Group, kinds: Kinds) -> list[Group]:
    """Experts get the keys that DeepSpeed gives only to the groups of a config's optimizer."""
    trained = _by_kind((p for p in group["params"] if p.requires_grad and p.numel()), kinds)
    return [
        {"params": params} | ({"moe": True, "name": kind.experts} if kind.experts else {})
        for kind, params in trained.items()
    ]


@PATCHES.wraps("Stage3._create_fp16_sub_groups", when=_is_given_kinds)
def _sub_groups_by_kind(original: Method, zero: Any, params_group: list[torch.Tensor]) -> Any:
    """A sub-group is one flat tensor."""
    by_kind = _by_kind(params_group, zero.optimizer.kinds_to_flatten)
    return [sub_group for params in by_kind.values() for sub_group in original(zero, params)]


@PATCHES.wraps("Stages1And2.param_groups", "BF16_Optimizer.param_groups", when=_is_split)
def _own_groups(original: Method, zero: Any) -> Any:
    """Scripts and schedulers see the groups that they made, and change each rate once."""
    return zero.optimizer.own_groups


@PATCHES.wraps("Engine._scheduler_from_config")
def _schedule_own_groups(original: Method, engine: Any, optimizer: Any) -> Any:
    """DeepSpeed's schedulers look through ZeRO's optimizer, where they would find the parts."""
    return original(engine, engine.basic_optimizer if _is_split(optimizer) else optimizer)


@PATCHES.wraps("Stages1And2.scaled_global_norm", when=_is_split)
def _norm_of_as_many_groups(original: Method, zero: Any, *args: Any, **kwargs: Any) -> Any:
    """Each group's norm is summed over all pipeline stages, and some have no tied weight."""
    missing = range(len(zero.bit16_groups), _MOST_GROUPS[zero])
    empty: list[list[torch.Tensor]] = [[] for _ in missing]
    with overriding(
        zero,
        bit16_groups=zero.bit16_groups + empty,
        params_in_partition=zero.params_in_partition + empty,
        averaged_gradients=zero.averaged_gradients | dict(zip(missing, empty, strict=True)),
        is_moe_param_group=getattr(zero, "is_moe_param_group", []) + [False] * len(missing),
    ):
        return original(zero, *args, **kwargs)

"""Keeping the copies of a parameter on different model-parallel ranks identical.

They get the same gradient, and nothing compares them afterwards. So their steps must round alike:
their blocks must hold the same elements, and their noise must be the same.
"""

import warnings
import zlib
from typing import Any, NamedTuple

import deepspeed
import torch
from deepspeed.moe.utils import is_moe_param
from deepspeed.runtime.utils import is_model_parallel_parameter

from dsquant.deepspeed import internals
from dsquant.errors import UnsupportedError
from dsquant.optim.base import QuantizedOptimizer
from dsquant.utils.ranks import failing_together, gather_objects
from dsquant.utils.shapes import whole_shape

_MARK = "Mark each shard with `param.tensor_model_parallel = True`"


class Kind(NamedTuple):
    """Which other ranks hold a parameter. Only those of one kind may share a flat tensor."""

    replicated: bool  # on every tensor-parallel rank
    tied: str  # its name, if another pipeline stage has it too
    experts: str  # the name of its expert-parallel group, if it has one


def kinds(engine: Any) -> dict[torch.Tensor, Kind]:
    is_cut, tied = internals.tensor_parallel_size(engine.mpu) > 1, set()
    if isinstance(engine.module, deepspeed.PipelineModule):
        tied = {weight for weight, _ in engine.module.get_tied_weights_and_groups()}
    return {
        param: Kind(
            replicated=is_cut and not is_model_parallel_parameter(param),
            tied=name if param in tied else "",
            experts=param.group_name if is_moe_param(param) else "",
        )
        for name, param in engine.module.named_parameters()
    }


def check(engine: Any, optimizer: QuantizedOptimizer[Any]) -> None:
    """On all ranks, while the optimizer still has the model's parameters."""
    if internals.tensor_parallel_size(engine.mpu) == 1:
        return
    own = {
        name: (whole_shape(param), _checksum(param))
        for name, param in engine.module.named_parameters()
        if param.requires_grad and not is_model_parallel_parameter(param)
    }
    copies = gather_objects(own, internals.tensor_parallel_group(engine.mpu), engine.device)
    with failing_together(near=engine.device, name_rank=False):
        _compare(copies)
        _refuse_partial_replicas(engine, optimizer)


def _checksum(param: torch.Tensor) -> float:
    """Tensor-parallel ranks may hold different experts, so theirs is not compared."""
    return 0.0 if is_moe_param(param) else param.detach().sum(dtype=torch.float32).item()


def _compare(copies: list[dict[str, Any]]) -> None:
    """A shard without its mark would share blocks with the replicas."""
    unequal = []
    for name in dict.fromkeys(name for copy in copies for name in copy):
        shapes, checksums = zip(*(copy.get(name, (None, 0.0)) for copy in copies), strict=True)
        if len(set(shapes)) > 1:
            raise UnsupportedError(
                f"{name} is not marked as a shard, and the tensor-parallel ranks hold it in the "
                f"shapes {list(shapes)}. {_MARK}."
            )
        if len(set(checksums)) > 1:
            unequal.append(name)
    if unequal:  # no refusal, since a checkpoint may be about to replace them
        warnings.warn(
            f"{len(unequal)} parameter(s), such as {unequal[0]}, differ between the tensor-"
            f"parallel ranks and are not marked as shards. {_MARK}, or the replicated parameters "
            "will drift apart; and give the replicated ones the same values on every rank.",
            stacklevel=1,
        )


def _refuse_partial_replicas(engine: Any, optimizer: QuantizedOptimizer[Any]) -> None:
    for param, settings in optimizer.each_parameter():
        rounds = settings.bits != 32 or engine.bf16_master_weights_and_gradients()
        if rounds and internals.is_partly_replicated(param):
            raise UnsupportedError(
                f"AutoTP shards the queries of {engine.param_names[param]} and replicates its keys "
                "and values, whose copies would drift apart in shared blocks. Keep its state in "
                'float32, with "dsquant": {"optimizer": {"float32": [...]}}, and use no '
                "bf16_master_weights_and_grads."
            )


def align_noise(engine: Any, optimizer: QuantizedOptimizer[Any]) -> None:
    """Seed each master tensor's noise by name, since its position differs between the ranks.

    Shards of one parameter get the same noise too, which biases none of them.
    """
    rank, ranks = internals.partition(engine)
    for master, name in internals.named_masters(engine):
        optimizer.adopt(master, (zlib.crc32(name.encode()), rank), ranks)

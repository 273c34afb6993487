"""Keeps a quantized weight packed while FSDP2, DTensor and checkpoints copy it to new buffers.

A script's scratch buffer and FSDP2's padding come from the same call. So the few PyTorch functions
that will copy the weight into the buffer are wrapped, and buffers are packed only while they run.
"""

import functools
from collections.abc import Callable
from typing import Any

import wrapt

from dsquant.tensors import patching
from dsquant.tensors.weight_ops import wanted

_FSDP2 = "torch.distributed.fsdp._fully_shard._fsdp_param"
_PLACEMENTS = "torch.distributed.tensor.placement_types"
_STAGER = "torch.distributed.checkpoint._state_dict_stager"
_DECODES = "would decode quantized weights"

# The wrapped functions: module, name, and what would go wrong with a plain buffer.
HOLDERS = (
    # allocates a meta model's parameters with empty_like
    ("torch.nn.modules.module", "Module.to_empty", f"to_empty {_DECODES}"),
    # copies this rank's rows into a padded buffer
    (_FSDP2, "FSDPParam._init_sharded_param", f"fully_shard {_DECODES}"),
    # pads the shard again after a load or a move
    (_FSDP2, "FSDPParam.reset_sharded_param", f"FSDP2's padding {_DECODES}"),
    # both allocate the buffer that receives a scattered shard
    (_PLACEMENTS, "Shard._shard_tensor", f"distribute_tensor {_DECODES}"),
    (_PLACEMENTS, "_StridedShard._shard_tensor", f"distribute_tensor {_DECODES}"),
    # both allocate the CPU copy of a state dict
    ("torch.distributed._state_dict_utils", "_iterate_state_dict", f"staging {_DECODES}"),
    (_STAGER, "StateDictStager._offload_tensor", "async_save would lose quantized weights"),
)


def _with_packed_buffers(original: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    before, wanted.packed = wanted.packed, True
    try:
        return original(*args, **kwargs)
    finally:
        wanted.packed = before


for _module, _name, _otherwise in HOLDERS:
    wrapt.register_post_import_hook(
        functools.partial(
            patching.wrap, name=_name, wrapper=_with_packed_buffers, otherwise=_otherwise
        ),
        _module,
    )

"""`weight_quantization.quantized_initialization`: zero.Init packs each weight as it is made.

Until an engine takes the model, a gathered weight shows its decoded values and is packed again
when it is put back. So initializers and loaders, which write floats, need to know nothing of this.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from deepspeed.runtime.zero.partition_parameters import Init
from deepspeed.runtime.zero.partition_parameters import (
    InsertPostInitMethodToModuleSubClasses as InitBase,
)
from torch import nn

from dsquant.deepspeed.config import block
from dsquant.deepspeed.patching import Method, route
from dsquant.deepspeed.weights import partitions
from dsquant.errors import ConfigError
from dsquant.formats.packing import Packing
from dsquant.kernels import weights as weight_kernels
from dsquant.weights.flat_parameter import mark_flat
from dsquant.weights.layers import set_weight
from dsquant.weights.slots import Slot, named_slots

_BUILDING, _BYTES = "dsquant_building", "dsquant_bytes"


@functools.cache
def install() -> None:
    route(InitBase, "__init__", _take_over)
    route(Init, "_post_init_method", _pack_new)
    route(Init, "_all_gather", _decode_gathered)
    route(Init, "_partition", _pack_again)


def finish(model: nn.Module) -> None:
    """From now on the layers read their weights packed."""
    for slot in [slot for _, slot in named_slots(model) if hasattr(slot.parameter, _BUILDING)]:
        weight = slot.parameter
        weight.partition()
        vars(weight).pop(_BUILDING, None)
        set_weight(slot, weight)


def _take_over(original: Method, init: Any, **kwargs: Any) -> None:
    original(init, **kwargs)
    init.quantized_initialization = None
    config = kwargs.get("ds_config")
    init.dsquant_settings = config and block.read_initialization(config._param_dict)


def _pack_new(original: Method, init: Any, module: nn.Module) -> None:
    weight = Slot(module).parameter
    # An Init that was made before dsquant joined has no settings.
    wanted = vars(init).get("dsquant_settings") and type(module) in (nn.Linear, nn.Embedding)
    if wanted and weight is not None and not partitions.is_partitioned(weight):
        weight.data = weight.data.to(init.local_device, init.dtype)
        packing = init.dsquant_settings.packing(str(module), Slot(module))
        try:
            parts = weight_kernels.quantize(packing, weight)
        except ConfigError:  # transformers leaves the memory as it found it, and loads later
            parts = packing.zeros(init.local_device)
        weight.requires_grad_(False).data = packing.flatten(parts, init.dtype)
        mark_flat(weight, packing)
        module.register_load_state_dict_pre_hook(_learn_name)
        original(init, module)
        vars(weight)[_BUILDING] = packing
    else:
        original(init, module)


def _learn_name(module: nn.Module, state_dict: Any, prefix: str, *rest: Any) -> None:
    if (weight := Slot(module).parameter) is not None:
        partitions.set_name(weight, prefix + Slot(module).attribute)


def _decode(packing: Packing, flat: torch.Tensor) -> torch.Tensor:
    return weight_kernels.dequantize(packing, packing.unflatten(flat))


def _decode_gathered(original: Method, init: Any, params: Sequence[Any], **kwargs: Any) -> Any:
    result = original(init, params, **kwargs)
    for param in params:
        if _BUILDING in vars(param) and _BYTES not in vars(param) and partitions.is_gathered(param):
            vars(param)[_BYTES] = param.data
            param.data = _decode(vars(param)[_BUILDING], param.data)
    return result


def _pack_again(
    original: Method, init: Any, params: Sequence[Any], *args: Any, **kwargs: Any
) -> None:
    problems = []
    for param in params:
        if (flat := vars(param).pop(_BYTES, None)) is None:
            continue
        packing, values, param.data = vars(param)[_BUILDING], param.data, flat
        # Quantizing decoded values again need not give the same codes.
        if kwargs.get("has_been_updated") and not torch.equal(values, _decode(packing, flat)):
            try:
                param.data = packing.flatten(weight_kernels.quantize(packing, values), flat.dtype)
            except ConfigError as error:
                problems.append(f"{partitions.name_of(param)}: {error}")
    original(init, params, *args, **kwargs)
    if problems:
        raise ConfigError("; ".join(problems))

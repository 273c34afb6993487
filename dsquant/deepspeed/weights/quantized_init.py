"""`weight_quantization.quantized_initialization`: zero.Init packs each weight as it is made.

Until an engine takes the model, a gathered weight shows its decoded values and is packed again
when it is put back. So initializers and loaders, which write floats, need to know nothing of this.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from dsquant.deepspeed.config import block
from dsquant.deepspeed.patching import Method, Patches
from dsquant.deepspeed.weights import partitions
from dsquant.errors import ConfigError
from dsquant.formats.packing import Packing
from dsquant.import_hooks.deepspeed import IN_OUR_SET_UP
from dsquant.kernels import weights as weight_kernels
from dsquant.weights.flat_parameter import mark_flat
from dsquant.weights.layers import set_weight
from dsquant.weights.slots import Slot, named_slots

_BUILDING, _BYTES = "dsquant_building", "dsquant_bytes"
PATCHES = Patches(needs={"Init": "local_device quantized_initialization"})


def finish(model: nn.Module) -> None:
    """From now on the layers read their weights packed."""
    for slot in [slot for _, slot in named_slots(model) if hasattr(slot.parameter, _BUILDING)]:
        weight = slot.parameter
        weight.partition()
        vars(weight).pop(_BUILDING, None)
        set_weight(slot, weight)


@PATCHES.wraps(
    "deepspeed.runtime.zero.partition_parameters.InsertPostInitMethodToModuleSubClasses.__init__",
    when=lambda _: IN_OUR_SET_UP.get(),
)
def _take_over(original: Method, init: Any, *args: Any, **kwargs: Any) -> None:
    """Turns off DeepSpeed's own quantized_initialization."""
    original(init, *args, **kwargs)
    init.quantized_initialization = None
    config = kwargs.get("ds_config")
    init.dsquant_settings = config and block.read_initialization(config._param_dict)


@PATCHES.wraps("Init._post_init_method")
def _pack_new(original: Method, init: Any, module: nn.Module) -> None:
    """Packs a new layer's weight before it is partitioned."""
    weight = Slot(module).parameter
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


@PATCHES.wraps("Init._all_gather")
def _decode_gathered(
    original: Method, init: Any, param_list: Sequence[Any], *args: Any, **kwargs: Any
) -> Any:
    """Initializers and loaders expect floats in a gathered weight."""
    result = original(init, param_list, *args, **kwargs)
    for param in param_list:
        if _BUILDING in vars(param) and _BYTES not in vars(param) and partitions.is_gathered(param):
            vars(param)[_BYTES] = param.data
            param.data = _decode(vars(param)[_BUILDING], param.data)
    return result


@PATCHES.wraps("Init._partition")
def _pack_again(
    original: Method, init: Any, param_list: Sequence[Any], *args: Any, **kwargs: Any
) -> None:
    """Packs what an initializer or a loader has written, before it is partitioned again."""
    problems = []
    for param in param_list:
        if (flat := vars(param).pop(_BYTES, None)) is None:
            continue
        packing, values, param.data = vars(param)[_BUILDING], param.data, flat
        # Quantizing decoded values again need not give the same codes.
        if kwargs.get("has_been_updated") and not torch.equal(values, _decode(packing, flat)):
            try:
                param.data = packing.flatten(weight_kernels.quantize(packing, values), flat.dtype)
            except ConfigError as error:
                problems.append(f"{partitions.name_of(param)}: {error}")
    original(init, param_list, *args, **kwargs)
    if problems:
        raise ConfigError("; ".join(problems))

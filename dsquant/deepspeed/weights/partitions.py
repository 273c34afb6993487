"""ZeRO-3's partitions, for flat parameters whose elements are packed bytes and not numbers."""

import contextlib
import gc
import math
import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from deepspeed.runtime import torch_autocast
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from torch import nn

from dsquant.deepspeed import compat
from dsquant.deepspeed.nvme.parameter_swapper import ParameterSwapper, is_in_our_swapper
from dsquant.deepspeed.patching import Method, Patches
from dsquant.errors import UnsupportedError
from dsquant.formats.packing import Packing
from dsquant.import_hooks.deepspeed import PARAMETER_NAME
from dsquant.tensors import QuantizedWeight
from dsquant.utils.ranks import failing_together
from dsquant.weights.flat_parameter import layout_of, mark_flat

# Settings under which DeepSpeed computes with the elements, each with its name on `zero.Init`.
COMPUTING_SETTINGS = {
    "zero_quantized_weights": "quantized_weights",
    "zero_quantized_nontrainable_weights": "quantized_nontrainable_weights",
    "use_all_reduce_for_fetch_params": "use_all_reduce_for_fetch_params",
}
PATCHES = Patches(needs={"Init": "param_swapper remote_device ds_process_group"})


def packing_in(param: torch.Tensor) -> Packing | None:
    """None unless `param` is a flat parameter."""
    layout = layout_of(param)
    return None if layout is None else layout.packing


def is_packed(param: torch.Tensor) -> bool:
    return isinstance(param, QuantizedWeight) or layout_of(param) is not None


def view_as(flat: nn.Parameter, dtype: torch.dtype) -> None:
    """View the bytes of a flat parameter as another dtype."""
    packing = packing_in(flat)
    if packing is None or flat.dtype == dtype:
        return
    if is_partitioned(flat):
        raise UnsupportedError(
            f"{name_of(flat)} was partitioned as {flat.dtype}, and the config asks for "
            f"{dtype}. Use one config for both."
        )
    flat.data = packing.flatten(packing.unflatten(flat), dtype)
    mark_flat(flat, packing)


def is_partitioned(param: Any) -> bool:
    return hasattr(param, "ds_id")


def is_gathered(param: Any) -> bool:
    return bool(param.ds_status == ZeroParamStatus.AVAILABLE)


def whole_shape(param: Any) -> tuple[int, ...]:
    return tuple(param.ds_shape if is_partitioned(param) else param.shape)


def local_values(param: Any) -> torch.Tensor:
    """What this rank holds of a parameter, wherever that is."""
    if is_in_our_swapper(param):
        return param.nvme_swapper.mapped(param)  # type: ignore[no-any-return]
    return (param.ds_tensor if is_partitioned(param) else param).detach()  # type: ignore[no-any-return]


def unpadded_values(param: Any) -> torch.Tensor:
    """`local_values` without a partition's padding, which may be uninitialized."""
    values = local_values(param)
    if not is_partitioned(param):
        return values
    start = torch.distributed.get_rank(param.ds_process_group) * values.numel()
    return values[: max(param.ds_numel - start, 0)]


def whole_values(param: Any) -> torch.Tensor:
    if not is_partitioned(param):
        return param.detach()  # type: ignore[no-any-return]
    with failing_together(param.ds_process_group):
        local_values(param)
    param.all_gather()
    values: torch.Tensor = param.data
    param.partition()
    return values


def kept_in_float32(init: Any, model: nn.Module) -> re.Pattern[str] | None:
    """Matches the names of the parameters that `init` would not cast. With offload it casts all."""
    if init.remote_device != init.local_device or not compat.has_keep_in_fp32():
        return None
    from deepspeed.runtime import keep_in_fp32

    return keep_in_fp32.keep_in_fp32_pattern(model, init.keep_in_fp32_modules, init.dtype)  # type: ignore[no-any-return]


def partition_new(init: Any, param: nn.Parameter) -> None:
    init._convert_to_zero_parameters([param])


def partition_like(old: Any, new: nn.Parameter) -> None:
    vars(new)["ds_zero_partition_process_group"] = old.ds_process_group
    old.convert_to_zero_parameters([new])


def external_registries(model: nn.Module) -> list[dict[int, nn.Parameter]]:
    """The parameters that modules have had gathered for them, and do not own."""
    registries = (vars(module).get("_external_params") for module in model.modules())
    return [registry for registry in registries if registry]


def give_up(old: Any, new: nn.Parameter, registries: Iterable[dict[int, nn.Parameter]]) -> None:
    """Free the partition and the swap file of `old`, whose place `new` has taken."""
    if is_in_our_swapper(old):
        old.nvme_swapper.discard(old)
    old.ds_tensor = old.ds_secondary_tensor = None
    for registry in registries:
        if registry.pop(id(old), None) is not None:
            registry[id(new)] = new


def forget_replaced(model: nn.Module) -> None:
    """Let go of the parameters that the model has dropped, as tying does, and of their files."""
    params: list[Any] = list(model.parameters())
    held = {param.ds_id for param in params if is_partitioned(param)}
    for swapper in {getattr(param, "nvme_swapper", None) for param in params}:
        if isinstance(swapper, ParameterSwapper) and swapper.id_to_path.keys() - held:
            gc.collect()  # a partitioned parameter refers to itself
            swapper.discard_orphans()


def set_name(param: torch.Tensor, name: str) -> None:
    """For errors, since DeepSpeed partitions a parameter without knowing its name."""
    vars(param)[PARAMETER_NAME] = name


def name_of(param: Any) -> str:
    return getattr(param, PARAMETER_NAME, None) or f"a parameter of shape {whole_shape(param)}"


def computing_settings(settings: Any, names: Iterable[str]) -> Iterator[str]:
    for setting, name in zip(COMPUTING_SETTINGS, names, strict=True):
        if getattr(settings, name, False):
            yield f"zero_optimization's {setting} would change the packed bytes. Remove it."


def _group(init: Any, param: Any) -> Any:
    return getattr(param, "ds_zero_partition_process_group", init.ds_process_group)


def _share(init: Any, param: Any) -> int:
    return int(-(-param.numel() // torch.distributed.get_world_size(_group(init, param))))


def _shrinkage(param: Any) -> float:
    """What would be swapped as floats is swapped packed too, or quantizing could cost memory."""
    packing = packing_in(param)
    return float(param.numel() / max(1, math.prod(packing.shape))) if packing else 1.0


def _require_room(init: Any, param: Any) -> None:
    with init.param_swapper.threshold_times(_shrinkage(param)):
        if init.param_swapper.swappable_tensor(numel=_share(init, param)):
            init.param_swapper.require_room(_share(init, param), name_of(param))


@PATCHES.wraps("Init._convert_to_zero_parameters")
def _check_buffers_first(
    original: Method, init: Any, param_list: Iterable[Any], *args: Any, **kwargs: Any
) -> None:
    """Checks buffer_size, largest parameter first, so that the error gives a size for all."""
    param_list = list(param_list)
    if isinstance(init.param_swapper, ParameterSwapper):
        for param in sorted(param_list, key=torch.numel, reverse=True):
            if not is_partitioned(param):
                _require_room(init, param)
    original(init, param_list, *args, **kwargs)


@PATCHES.wraps("Init._zero_init_param")
def _partition_first(original: Method, init: Any, param: Any) -> None:
    """DeepSpeed would cast packed bytes, and choose what to swap by their smaller size."""
    packing, swapper = packing_in(param), init.param_swapper
    if packing and (reasons := list(computing_settings(init, COMPUTING_SETTINGS.values()))):
        raise UnsupportedError(f"zero.Init cannot partition {name_of(param)}: {' '.join(reasons)}")
    if not isinstance(swapper, ParameterSwapper):
        return original(init, param)  # type: ignore[no-any-return]
    if packing and param.dtype != swapper.dtype:
        raise UnsupportedError(
            f"{name_of(param)} is quantized from {param.dtype}, and the NVMe swapper holds only "
            f'{swapper.dtype}. Give the model one dtype, or enable "bf16" or "fp16".'
        )
    _require_room(init, param)
    with swapper.threshold_times(_shrinkage(param)), failing_together(_group(init, param)):
        original(init, param)


@PATCHES.wraps("dsquant.tensors.weight_functions.holding")
@contextlib.contextmanager
def _gather_if_released(original: Method, flat: Any) -> Iterator[None]:
    """As DeepSpeed's own product does, for a use of the weight that its hooks did not see."""
    released = is_partitioned(flat) and flat.ds_status == ZeroParamStatus.NOT_AVAILABLE
    with contextlib.ExitStack() as stack:
        if released:
            flat.all_gather()
            stack.callback(flat.partition)
        yield


def move_buffers(model: nn.Module, device: torch.device) -> None:
    """DeepSpeed moves nothing in a partitioned model, and `Partitioner` sees only parameters."""
    if any(is_partitioned(param) and PARAMETER_NAME in vars(param) for param in model.parameters()):
        for module in model.modules():
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, buffer.to(device))


@PATCHES.wraps(
    "deepspeed.runtime.keep_in_fp32.tensors_to_keep_in_fp32", exists=compat.has_keep_in_fp32()
)
def _never_upcast(original: Method, *args: Any) -> Any:
    """keep_in_fp32_modules would cast packed bytes."""
    return [match for match in original(*args) if packing_in(match[1]) is None]


@PATCHES.wraps("deepspeed.runtime.engine.init_autocast_params")
def _never_cast_in_transit(original: Method, engine: Any, *args: Any) -> None:
    """torch_autocast would cast packed bytes for their all-gather."""
    original(engine, *args)
    for param in engine.module.parameters():
        if packing_in(param):
            vars(param).pop(torch_autocast.PARAM_COMM_DTYPE_ATTR_NAME, None)

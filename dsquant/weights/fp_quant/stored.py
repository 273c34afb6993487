"""FP-Quant's tensors: making them from a float weight, and reading them from a checkpoint."""

import dataclasses
import warnings
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from dsquant.errors import CheckpointError, ConfigError
from dsquant.formats.fp4 import FOREIGN, Fp4Packing
from dsquant.formats.minifloats import NVFP4_LARGEST, ROTATIONS
from dsquant.formats.packing import Packing
from dsquant.kernels import minifloats
from dsquant.kernels import weights as weight_kernels
from dsquant.kernels.rotations import rotate, rotation_matrix
from dsquant.tensors import QuantizedWeight
from dsquant.weights.fp_quant.config import FPQuantConfig
from dsquant.weights.layers import packing_of
from dsquant.weights.slots import is_sharded

GLOBAL_SCALES = ("weight_global_scale", "act_global_scale")
MATRICES = ("forward_hadamard_matrix", "backward_hadamard_matrix")
BUFFERS = (*GLOBAL_SCALES, *MATRICES)
WEIGHTS = ("weight", "dqweight", "qweight", "scales")

_UNNOTICED_CLIPPING = 7 / 6  # no worse than rounding in E2M1's top interval
_SCALE_DTYPES = {"mxfp4": torch.float8_e8m0fnu, "nvfp4": torch.float8_e4m3fn}


class Layer(nn.Linear):
    """The tensors that an `FPQuantLinear` holds."""

    config: FPQuantConfig
    dqweight: Tensor
    weight_global_scale: Tensor
    act_global_scale: Tensor
    forward_hadamard_matrix: Tensor
    backward_hadamard_matrix: Tensor  # FP-Quant stores it and never reads it

    def _default_buffers(self, weight: Tensor) -> dict[str, Tensor]:
        config = self.config
        scale = torch.full((1,), config.global_scale, dtype=torch.float32, device=weight.device)
        matrix = rotation_matrix(config.transform_init, config.hadamard_group_size)
        return {name: scale.clone() for name in GLOBAL_SCALES} | {
            name: matrix.to(weight.device, weight.dtype, copy=True) for name in MATRICES
        }


def require_keys(
    config: FPQuantConfig, needed: Collection[str], found: Collection[str], prefix: str
) -> None:
    """Early checkpoints have no global scales. Those of MXFP4 are constants, and can be missed."""
    scales = GLOBAL_SCALES if config.forward_dtype == "nvfp4" else ()
    if missing := [prefix + key for key in (*needed, MATRICES[0], *scales) if key not in found]:
        raise CheckpointError(f"the {config.forward_dtype} checkpoint lacks {', '.join(missing)}")


def round_weight(weight: Tensor, config: FPQuantConfig, buffers: Mapping[str, Tensor]) -> Tensor:
    """A `QuantizedWeight`, or pseudoquantization's rotated floats."""
    matrix, scale = buffers[MATRICES[0]], buffers[GLOBAL_SCALES[0]]
    if config.packed:
        codes, scales = minifloats.quantize(weight, config.codec, scale, matrix)
        rounded: Tensor = _packed(codes, scales, config, weight.dtype, buffers)
        sound = weight.is_meta or not (scales == config.codec.scale_bytes[2]).any()
    else:
        rounded = minifloats.fake_quantize(weight, config.codec, scale, matrix)[0]
        sound = weight.is_meta or bool(rounded.isfinite().all())
    if not sound:
        raise ConfigError(f"cannot quantize values that are not finite in {weight.dtype}")
    return rounded


def _packed(
    codes: Tensor,
    scales: Tensor,
    config: FPQuantConfig,
    dtype: torch.dtype,
    buffers: Mapping[str, Tensor],
) -> QuantizedWeight:
    packing = Fp4Packing(
        config.forward_dtype,
        (len(codes), 2 * codes.shape[1]),
        dtype,
        config.forward_method,
        _kind(buffers[MATRICES[0]], config.transform_init),
        config.hadamard_group_size,
        activations=False,
    )
    return QuantizedWeight(packing, packing.assemble(codes, scales, buffers[GLOBAL_SCALES[0]]))


def _kind(matrix: Tensor, expected: str) -> str:
    """FP-Quant's exporter stores its matrix, and leaves `transform_init` out of the config."""
    if matrix.is_meta:
        return expected
    values = matrix.to("cpu", torch.float32)
    for kind in ROTATIONS:
        if _is_close(values, rotation_matrix(kind, len(matrix))):
            return kind
    return FOREIGN


def differs_in_rotation_or_dtype(given: Packing, held: Fp4Packing) -> bool:
    """Whether nothing else differs, apart from the number of rows, which sharding changes."""
    same = {"rotation": held.rotation, "dtype": held.dtype, "shape": held.shape}
    return isinstance(given, Fp4Packing) and dataclasses.replace(given, **same) == held  # type: ignore[arg-type]


def global_scale(key: str, given: Tensor, config: FPQuantConfig) -> Tensor:
    """A checked global scale, as one float32 element."""
    if given.numel() != 1:
        raise CheckpointError(f"{key} has the shape {tuple(given.shape)}, and should be one number")
    scale = given.detach().reshape(1).float()
    if scale.is_meta:
        return scale
    if not 0 < scale.item() < torch.inf:
        raise CheckpointError(f"{key} is {scale.item()}, and should be finite and above 0")
    if config.forward_dtype == "mxfp4" and scale.item() != config.global_scale:
        raise CheckpointError(
            f"{key} is {scale.item()}, and mxfp4 with forward_method={config.forward_method!r} "
            f"has {config.global_scale}"
        )
    return scale


def adapt(layer: Layer, state: dict[str, Any], prefix: str) -> None:
    """Check the layer's entries in `state`, and turn them into the tensors that it holds."""
    config, given = layer.config, _entries(layer, state, prefix)
    ours, keys = config.parameter_name, config.weight_keys
    rounded = not config.store_master_weights and any(key in given for key in keys)
    if not rounded and "weight" not in given:
        adapted = _buffers_alone(layer, given, prefix)
        state.update({prefix + name: tensor for name, tensor in adapted.items()})
        return
    floats = not rounded and _is_float_matrix(given["weight"])
    if not floats or given.keys() & BUFFERS:  # else it is a plain layer's state
        require_keys(config, keys if rounded else (), given, prefix)
    adapted = dict(layer.named_buffers(recurse=False))
    if adapted[MATRICES[0]].is_meta:  # it is being filled by assignment
        first = next(iter(given.values()))
        adapted = layer._default_buffers(first.new_empty(0, dtype=adapted[MATRICES[0]].dtype))
    adapted |= _buffers(layer, given, prefix)
    if floats and config.forward_dtype == "nvfp4" and GLOBAL_SCALES[0] not in given:
        _warn_of_clipping(given["weight"], adapted, prefix)

    shape = (layer.out_features, layer.in_features)
    if rounded and config.packed:
        adapted[ours] = _read_packed(layer, given, adapted, prefix)
    elif rounded and not any(map(is_sharded, layer.parameters())):
        adapted[ours] = _finite(given, ours, prefix, shape, _compute_dtype(layer))
    elif floats and not config.store_master_weights:
        values = _finite(given, "weight", prefix, shape, _compute_dtype(layer))
        adapted[ours] = round_weight(values, config, adapted)
    if ours in adapted:
        for name in ("weight", *keys):
            state.pop(prefix + name, None)
    state.update({prefix + name: tensor for name, tensor in adapted.items()})


def _warn_of_clipping(weight: Tensor, buffers: Mapping[str, Tensor], prefix: str) -> None:
    """The layer's global scale may have been calibrated on other weights."""
    matrix, values = buffers[MATRICES[0]], getattr(weight, "_local_tensor", weight).detach()
    if values.is_meta or not values.numel() or values.shape[1] % len(matrix):
        return
    limit = NVFP4_LARGEST / buffers[GLOBAL_SCALES[0]].item()
    largest = rotate(values.float(), matrix).abs().max().item()
    if limit * _UNNOTICED_CLIPPING < largest < torch.inf:
        warnings.warn(
            f"{prefix}weight reaches {largest:.3g} when rotated, and the global scale clips "
            f"it at {limit:.3g}. Load full-precision weights before calibrating.",
            stacklevel=1,
        )


def _entries(layer: Layer, state: dict[str, Any], prefix: str) -> dict[str, Tensor]:
    """Drops the empty stand-ins that transformers saves for the other modes' tensors."""
    used, given = (layer.config.parameter_name, *layer.config.weight_keys, *BUFFERS), {}
    for name in (*WEIGHTS, *BUFFERS):
        if isinstance(tensor := state.get(prefix + name), Tensor):
            if tensor.numel() or name in used:
                given[name] = tensor
            else:
                del state[prefix + name]
    return given


def _buffers_alone(layer: Layer, given: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """For a checkpoint without the weight: the rotation and scale that rounded ours must stay."""
    buffers = _buffers(layer, given, prefix)
    if layer.config.store_master_weights:
        return buffers
    if MATRICES[0] in buffers:
        matrix = layer.forward_hadamard_matrix
        if not _is_close(buffers[MATRICES[0]].to(matrix), matrix):
            raise CheckpointError(
                f"{prefix}{MATRICES[0]} is not the layer's, and comes without its weight"
            )
    if GLOBAL_SCALES[0] in buffers:
        buffers[GLOBAL_SCALES[0]] = layer.weight_global_scale
    return buffers


def _is_close(matrix: Tensor, other: Tensor) -> bool:
    """Either may have been rounded to bfloat16."""
    return matrix.is_meta or torch.allclose(matrix, other, rtol=2**-8, atol=0)


def _compute_dtype(layer: Layer) -> torch.dtype:
    packing = packing_of(layer)
    return packing.dtype if packing else layer.dqweight.dtype


def _is_float_matrix(weight: Tensor) -> bool:
    """False for a flat parameter, and for a packed weight or its shard."""
    local = getattr(weight, "_local_tensor", weight)
    return local.dim() == 2 and not isinstance(local, QuantizedWeight)


def _buffers(layer: Layer, given: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    config, buffers = layer.config, {}
    # FP-Quant's emulation of MXFP4 never reads the global scales.
    ignored = config.pseudoquantization and config.forward_dtype == "mxfp4"
    for name in given.keys() & GLOBAL_SCALES:
        scale = given[name].new_full((1,), config.global_scale) if ignored else given[name]
        buffers[name] = global_scale(prefix + name, scale, config)
    for name in given.keys() & MATRICES:
        shape = (config.hadamard_group_size, config.hadamard_group_size)
        buffers[name] = _finite(given, name, prefix, shape, getattr(layer, name).dtype)
    return buffers


def _read_packed(
    layer: Layer, given: dict[str, Tensor], buffers: dict[str, Tensor], prefix: str
) -> QuantizedWeight:
    config, rows = layer.config, layer.out_features
    codes = _bytes(given, "qweight", prefix, torch.float4_e2m1fn_x2)
    _require_shape(f"{prefix}qweight", codes, (rows, layer.in_features // 2))
    scales = _bytes(given, "scales", prefix, _SCALE_DTYPES[config.forward_dtype])
    blocks = layer.in_features // config.codec.block
    if scales.shape == (rows + -rows % 128, blocks + -blocks % 4):  # as QuTLASS pads them
        scales = scales[:rows, :blocks]
    _require_shape(f"{prefix}scales", scales, (rows, blocks))
    weight = _packed(
        codes.contiguous(), scales.contiguous(), config, _compute_dtype(layer), buffers
    )
    weight_kernels.check(weight.packing, weight.parts, f"{prefix}scales")
    return weight


def _bytes(given: dict[str, Tensor], name: str, prefix: str, typed: torch.dtype) -> Tensor:
    if given[name].dtype not in (torch.uint8, typed):
        raise CheckpointError(f"{prefix}{name} is {given[name].dtype}, and should be torch.uint8")
    return given[name].detach().view(torch.uint8)


def _finite(
    given: dict[str, Tensor], name: str, prefix: str, shape: tuple[int, int], dtype: torch.dtype
) -> Tensor:
    _require_shape(prefix + name, given[name], shape)
    values = given[name].detach().to(dtype)
    if not given[name].is_floating_point() or not (values.is_meta or values.isfinite().all()):
        raise CheckpointError(f"{prefix}{name} should hold floats that are finite in {dtype}")
    return values


def _require_shape(key: str, tensor: Tensor, shape: tuple[int, int]) -> None:
    if tensor.shape != shape:
        raise CheckpointError(f"{key} has the shape {tuple(tensor.shape)}, and should have {shape}")

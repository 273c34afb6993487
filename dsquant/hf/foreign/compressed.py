"""compressed-tensors. A layer's tensors show which of the config's schemes it has."""

import dataclasses
import math
from typing import Any

import pydantic
import torch

from dsquant.formats.packing import WEIGHT_DTYPES, Parts
from dsquant.hf.foreign.floats import fp8_weight
from dsquant.hf.foreign.source import (
    Entry,
    ForeignWeight,
    Source,
    Tile,
    Weights,
    integer_parts,
    sorted_by_group,
    tiles_in,
    unpacked,
)

_FORMATS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mixed-precision"),
)
_E4M3, _INDICES = torch.float8_e4m3fn, (torch.int32, torch.int64)


class _Scheme(pydantic.BaseModel):
    """The `weights` of one of the `config_groups`."""

    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[pydantic.PositiveInt, pydantic.PositiveInt] | None = None
    actorder: str | bool | None = None

    def tile(self, rows: int, columns: int) -> Tile:
        if self.block_structure:
            return min(self.block_structure[0], rows), min(self.block_structure[1], columns)
        if self.group_size and self.group_size > 0:
            return 1, min(self.group_size, columns)
        return 1 if self.strategy == "channel" or self.group_size else rows, columns


def weights(source: Source) -> Weights:
    schemes = _schemes(source)
    for layer in source.prefixes(".weight_scale"):
        stored = source.unclaimed.get(
            f"{layer}.weight_packed", source.unclaimed.get(f"{layer}.weight")
        )
        read = {torch.uint8: _fp4, _E4M3: _fp8}.get(
            getattr(stored, "dtype", _INDICES[0]), _integers
        )
        yield f"{layer}.weight", read(source, layer, schemes)


def _schemes(source: Source) -> list[_Scheme]:
    settings, schemes = source.settings, []
    if settings.get("transform_config"):
        source.refuse("a transform_config")
    try:
        sparsity = (settings.get("sparsity_config") or {}).get("format", "dense")
        source.require("the sparsity", sparsity, "dense")
        source.require("the format", settings.get("format"), *_FORMATS)
        for group in settings["config_groups"].values():
            source.require("the format", group.get("format") or settings["format"], *_FORMATS)
            source.rounds_activations |= bool(group.get("input_activations"))
            schemes += [_Scheme.model_validate(group["weights"])] if group["weights"] else []
    except (KeyError, AttributeError, pydantic.ValidationError) as error:
        source.damaged(f"its quantization_config cannot be read: {error!r}")
    for scheme in schemes:
        source.require("num_bits", scheme.num_bits, 4, 8)
        source.require("the type", scheme.type, "int", "float")
        if scheme.type == "float" and not scheme.symmetric:
            source.refuse("asymmetric floats")
    return schemes


def _fitting(
    source: Source, layer: str, schemes: list[_Scheme], shape: Any, scales: Entry, *kind: Any
) -> tuple[list[_Scheme], Tile]:
    """The schemes of this type and bits that give so many scales, and the tile that they share."""
    grid = scales.shape if len(scales.shape) == 2 else (1, math.prod(scales.shape))
    alike = (scheme for scheme in schemes if (scheme.type, scheme.num_bits) == kind)
    fitting = [scheme for scheme in alike if tiles_in(shape, scheme.tile(*shape)) == grid]
    if len(tiles := {scheme.tile(*shape) for scheme in fitting}) != 1:
        source.damaged(
            f"{layer}.weight_scale has the shape {scales.shape}, which fits {len(tiles)} of the "
            f"config_groups for a weight of {shape} in {kind[1]} bits"
        )
    return fitting, tiles.pop()


def _fp8(source: Source, layer: str, schemes: list[_Scheme]) -> ForeignWeight:
    codes = source.claim(f"{layer}.weight", (_E4M3,), None, None)
    scales = source.claim(f"{layer}.weight_scale", WEIGHT_DTYPES)
    _, tile = _fitting(source, layer, schemes, codes.shape, scales, "float", 8)
    return fp8_weight(source, layer, codes, scales, tile, scales.dtype)


def _fp4(source: Source, layer: str, schemes: list[_Scheme]) -> ForeignWeight:
    codes = source.claim(f"{layer}.weight_packed", (torch.uint8,), None, None)
    shape = codes.shape[0], codes.shape[1] * 2
    scales = source.claim(f"{layer}.weight_scale", (_E4M3, torch.uint8), None, None)
    is_nv = scales.dtype == _E4M3
    _, tile = _fitting(source, layer, schemes, shape, scales, "float", 4)
    source.require(f"groups in {layer} of", tile[1], 16 if is_nv else 32)
    overall = source.claim(f"{layer}.weight_global_scale", (torch.float32,), 1) if is_nv else None
    packing = source.packing(layer, "nvfp4" if is_nv else "mxfp4", shape, source.dtype)
    return ForeignWeight(
        packing,
        lambda: packing.assemble(
            codes.read(), scales.read().view(torch.uint8), overall.read() if overall else 1.0
        ),
    )


def _integers(source: Source, layer: str, schemes: list[_Scheme]) -> ForeignWeight:
    """Words hold each code plus 2^(bits - 1), as ours do. Codes in int8 are signed."""
    if f"{layer}.weight" in source.unclaimed:
        codes = source.claim(f"{layer}.weight", (torch.int8,), None, None)
        shape, bits = codes.shape, 8
    else:
        shape = tuple(source.claim(f"{layer}.weight_shape", _INDICES, 2).read().tolist())
        codes = source.claim(f"{layer}.weight_packed", (torch.int32,), shape[0], None)
        bits = 4 if codes.shape[1] == math.ceil(shape[1] / 8) else 8
        if codes.shape[1] != math.ceil(shape[1] * bits / 32):
            source.damaged(f"{layer}.weight_packed has not the size of a matrix of {shape}")
    scales = source.claim(f"{layer}.weight_scale", WEIGHT_DTYPES)
    fitting, tile = _fitting(source, layer, schemes, shape, scales, "int", bits)
    grid = tiles_in(shape, tile)
    zeros = _zero_points(source, f"{layer}.weight_zero_point", fitting, grid, bits)
    is_ordered = all(scheme.actorder in ("group", "dynamic", True) for scheme in fitting)
    claim = source.claim if is_ordered and grid[1] > 1 else source.claim_if_there
    g_idx = claim(key := f"{layer}.weight_g_idx", _INDICES, shape[1])
    packing = source.packing(
        layer, f"int{bits}_zp", shape, scales.dtype, group_size=tile[1], symmetric=not zeros
    )
    packing = dataclasses.replace(packing, order_rows=0) if g_idx else packing

    def unsigned(stored: torch.Tensor, count: int) -> torch.Tensor:
        if stored.dtype == torch.int8:
            return (stored.short() + (1 << bits - 1)).to(torch.uint8)
        return unpacked(stored, bits)[:, :count]

    def repack() -> Parts:
        values, order = unsigned(codes.read(), shape[1]), {}
        if g_idx:
            values, order["order"] = sorted_by_group(source, key, values, g_idx.read(), tile[1])
        points = unsigned(zeros.read().view(-1, grid[1]).T, grid[0]).T if zeros else None
        return integer_parts(packing, values, scales.read().view(grid), points, tile) | order

    return ForeignWeight(packing, repack)


def _zero_points(
    source: Source, key: str, schemes: list[_Scheme], grid: tuple[int, int], bits: int
) -> Entry | None:
    """In words they are packed along the rows."""
    if key not in source.unclaimed and any(scheme.symmetric for scheme in schemes):
        return None
    zeros = source.claim(key, (torch.int32, torch.int8))
    rows = grid[0] if zeros.dtype == torch.int8 else math.ceil(grid[0] * bits / 32)
    if zeros.shape != (rows, grid[1]) and not math.prod(zeros.shape) == math.prod(grid) == 1:
        source.damaged(f"{key} has the shape {zeros.shape}, not {(rows, grid[1])}")
    return zeros

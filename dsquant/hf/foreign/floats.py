"""Fine-grained FP8, and gpt-oss's experts in MXFP4."""

import torch

from dsquant.formats.packing import WEIGHT_DTYPES, Parts
from dsquant.formats.stack import StackPacking
from dsquant.hf.foreign.source import (
    Entry,
    ForeignWeight,
    Source,
    Tile,
    Weights,
    per_group,
    tiles_in,
)

_POWERS = (torch.float8_e8m0fnu, torch.uint8)  # of two, as their exponent plus 127
_MX_BLOCK = 32


def fp8_weights(source: Source) -> Weights:
    source.rounds_activations = True
    block = source.settings.get("weight_block_size")
    if block is not None and not (isinstance(block, list | tuple) and len(block) == 2):
        source.damaged(f"weight_block_size is {block!r}, not two sizes")
    # A multiplier under either name. AutoFP8 wrote the second.
    suffix = "_scale_inv" if source.prefixes("_scale_inv") else "_scale"
    for name in filter(source.unclaimed.__contains__, source.prefixes(suffix)):
        codes = source.claim(name, (torch.float8_e4m3fn,))
        source.require(f"the dimensions of {name}", len(codes.shape), 2, 3)
        rows, columns = (source.size("weight_block_size", n) for n in block or codes.shape[-2:])
        grid = *codes.shape[:-2], *tiles_in(codes.shape, (rows, columns))
        scales = source.claim(name + suffix, (*WEIGHT_DTYPES, *_POWERS), *grid if block else ())
        if torch.Size(scales.shape).numel() != torch.Size(grid).numel():
            source.damaged(f"{name} has several scales, and there is no weight_block_size")
        yield name, fp8_weight(source, name, codes, scales, (rows, columns), source.dtype)


def fp8_weight(
    source: Source, name: str, codes: Entry, scales: Entry, tile: Tile, dtype: torch.dtype
) -> ForeignWeight:
    """A matrix, or a stack of them."""
    matrix = source.packing(name, "fp8", codes.shape[-2:], dtype, group_size=tile[1])
    experts = codes.shape[:-2]

    def repack() -> Parts:
        stored = scales.read().view(*experts, *tiles_in(codes.shape, tile))
        stored = stored.view(_POWERS[0]) if scales.dtype in _POWERS else stored
        each = per_group(matrix, stored.float(), tile)
        return {"codes": codes.read().view(torch.uint8), "scales": each}

    if not experts:
        return ForeignWeight(matrix, repack)

    def transposed() -> ForeignWeight:
        grid = *experts, *tiles_in(codes.shape, tile)
        flipped = codes.transposed(codes.shape), scales.transposed(grid)
        return fp8_weight(source, name, *flipped, (tile[1], tile[0]), dtype)

    return ForeignWeight(StackPacking.create(matrix, experts[0], False), repack, transposed)


def gpt_oss_weights(source: Source) -> Weights:
    for name in source.prefixes("_blocks"):
        yield name, _mxfp4_stack(source, name)


def _mxfp4_stack(source: Source, name: str) -> ForeignWeight:
    codes = source.claim(f"{name}_blocks", (torch.uint8,), None, None, None, _MX_BLOCK // 2)
    experts, outputs, blocks, _ = codes.shape
    scales = source.claim(f"{name}_scales", _POWERS, experts, outputs, blocks)
    matrix = source.packing(name, "mxfp4", (outputs, blocks * _MX_BLOCK), source.dtype)
    return ForeignWeight(
        StackPacking.create(matrix, experts, transposed=True),
        lambda: {"codes": codes.read().flatten(2), "scales": scales.read().view(torch.uint8)},
    )

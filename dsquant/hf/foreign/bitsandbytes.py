"""bitsandbytes' NF4 and FP4. A weight is flattened, and its blocks may cross rows."""

import math
from typing import Any

import pydantic
import torch

from dsquant.formats.packing import WEIGHT_DTYPES, Parts
from dsquant.hf.foreign.source import ForeignWeight, Source, Weights

_FORMATS = {"nf4": "nf4", "fp4": "bnb_fp4"}
_BYTES, _FLOATS = (torch.uint8,), (torch.float32,)


class _State(pydantic.BaseModel):
    """The JSON that is stored as a tensor beside each weight."""

    shape: tuple[pydantic.PositiveInt, pydantic.PositiveInt]
    dtype: str
    blocksize: pydantic.PositiveInt
    nested_blocksize: pydantic.PositiveInt | None = None  # with double quantization
    nested_offset: float = math.nan


def weights(source: Source) -> Weights:
    if source.settings.get("load_in_8bit"):
        source.refuse("load_in_8bit")
    for kind, format in _FORMATS.items():
        suffix = f".quant_state.bitsandbytes__{kind}"
        for name in source.prefixes(suffix):
            text = source.claim(name + suffix, _BYTES, None).read().numpy().tobytes()
            try:
                state = _State.model_validate_json(text)
            except pydantic.ValidationError as error:
                source.damaged(f"{name + suffix} is not the state of a matrix: {error}")
            yield name, _weight(source, name, format, state)


def _weight(source: Source, name: str, format: str, state: _State) -> ForeignWeight:
    dtype: Any = getattr(torch, state.dtype, state.dtype)
    packing = source.packing(name, format, state.shape, dtype, group_size=state.blocksize)
    codes = source.claim(name, (torch.uint8, *WEIGHT_DTYPES), None, 1)  # any bnb_4bit_quant_storage
    if codes.shape[0] * codes.dtype.itemsize != packing.parts["codes"].nbytes:
        source.damaged(f"{name} has not the size of a matrix of {state.shape}")
    blocks, nesting = math.ceil(math.prod(state.shape) / state.blocksize), state.nested_blocksize
    absmax = source.claim(f"{name}.absmax", _BYTES if nesting else _FLOATS, blocks)
    source.claim(f"{name}.quant_map", _FLOATS, 16)  # which bitsandbytes does not read either
    if nesting:
        outer = source.claim(f"{name}.nested_absmax", _FLOATS, math.ceil(blocks / nesting))
        table = source.claim(f"{name}.nested_quant_map", _FLOATS, 256)

    def repack() -> Parts:
        scales = absmax.read()
        if nesting:
            scales = table.read()[scales.int()] * outer.read().repeat_interleave(nesting)[:blocks]
            scales += state.nested_offset
        starts = torch.arange(0, math.prod(state.shape), packing.group_size)
        parts = {
            "codes": codes.read().view(torch.uint8),
            "scales": scales[starts // state.blocksize],
        }
        return {key: part.view(state.shape[0], -1) for key, part in parts.items()}

    return ForeignWeight(packing, repack)

"""Compiles the FP4 and FP8 programs for an H100, without one, and prints what came out as JSON."""

import json

import torch

from dsquant.formats.minifloats import MXFP4_ABS_MAX, MXFP4_QUEST, MXFP8, MXFP8_TILES, NVFP4
from dsquant.kernels import minifloats
from dsquant.kernels.triton import OPTIONS
from dsquant.kernels.triton import minifloats as programs
from tests import sm90


def arguments(program, codec, dtype, rows, names):
    floats, raw = torch.empty(rows, 1024, dtype=dtype), torch.empty(rows, 512, dtype=torch.uint8)
    parts = {"values": floats, "decoded": floats, "codes": raw, "scales": raw[:, :32]}
    parts.update(rotation=torch.eye(32), importance=torch.ones(1024), unclipped=raw.bool())
    operands = minifloats.Operands(torch.ones(1), **{name: parts[name] for name in names.split()})
    return programs.arguments(program, codec, operands) | OPTIONS


def report(program, codec, dtype, names):
    many, one = (arguments(program, codec, dtype, rows, names) for rows in (16, 1))
    first, second = (sm90.specialize(program, **named)[1:] for named in (many, one))
    assert first == second, "a shape would compile"
    ptx = sm90.machine_code(program, **many).ptx
    return {"fused": ptx.count("fma.rn"), "approximate": ptx.count(".approx") + ptx.count(".full")}


if __name__ == "__main__":
    searched = NVFP4._replace(below=2, above=6)
    quantize, dequantize = programs.quantize_tile, programs.dequantize_tile
    cases = [
        (quantize, MXFP4_QUEST, torch.bfloat16, "values rotation decoded unclipped"),
        (quantize, MXFP4_ABS_MAX, torch.float32, "values codes scales"),
        (quantize, searched, torch.float16, "values importance codes scales"),
        (quantize, MXFP8_TILES, torch.float16, "values decoded"),
        (dequantize, NVFP4, torch.bfloat16, "codes scales decoded"),
        (dequantize, MXFP8, torch.float32, "codes scales decoded"),
    ]
    print(json.dumps([report(*case) for case in cases]))

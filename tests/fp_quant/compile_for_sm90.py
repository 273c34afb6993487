"""Compiles the FP4 and FP8 programs for an H100, without one, and prints what came out as JSON."""

import json

import torch
import triton
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from dsquant.kernels import minifloats
from dsquant.kernels.triton import OPTIONS
from dsquant.kernels.triton import minifloats as programs
from tests.kernels.compile_for_sm90 import TARGET


def specialize(program, codec, dtype, rows, names):
    """As a launch would."""
    floats, raw = torch.empty(rows, 1024, dtype=dtype), torch.empty(rows, 512, dtype=torch.uint8)
    parts = {"values": floats, "decoded": floats, "codes": raw, "scales": raw[:, :32]}
    parts.update(rotation=torch.eye(32), importance=torch.ones(1024), unclipped=raw.bool())
    operands = minifloats.Operands(torch.ones(1), **{name: parts[name] for name in names.split()})
    compiler, named = (
        make_backend(TARGET),
        programs.arguments(program, codec, operands, floats) | OPTIONS,
    )
    bind = create_function_from_signature(program.signature, program.params, compiler)
    return program._pack_args(compiler, named, *bind(**named))


def report(program, codec, dtype, names):
    options, *source = specialize(program, codec, dtype, 16, names)
    assert source == list(specialize(program, codec, dtype, 1, names)[1:]), "a shape would compile"
    kernel = triton.compile(ASTSource(program, *source), target=TARGET, options=options.__dict__)
    ptx = kernel.asm["ptx"]
    return {"fused": ptx.count("fma.rn"), "approximate": ptx.count(".approx") + ptx.count(".full")}


if __name__ == "__main__":
    searched = minifloats.NVFP4._replace(below=2, above=6)
    quantize, dequantize = programs.quantize_tile, programs.dequantize_tile
    cases = [
        (quantize, minifloats.MXFP4_QUEST, torch.bfloat16, "values rotation decoded unclipped"),
        (quantize, minifloats.MXFP4_ABS_MAX, torch.float32, "values codes scales"),
        (quantize, searched, torch.float16, "values importance codes scales"),
        (quantize, minifloats.MXFP8_TILES, torch.float16, "values decoded"),
        (dequantize, minifloats.NVFP4, torch.bfloat16, "codes scales decoded"),
        (dequantize, minifloats.MXFP8, torch.float32, "codes scales decoded"),
        (programs.multiply_rows, minifloats.NVFP4, torch.float32, "values codes scales"),
    ]
    print(json.dumps([report(*case) for case in cases]))

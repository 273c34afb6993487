"""Compiles the integer weights' programs for an H100, as they are launched, and prints JSON."""

import json
import re

import torch
from triton.runtime.jit import JITFunction

from dsquant.kernels.packing import packing_for
from dsquant.kernels.triton import integers
from tests import sm90

results = []


def compile_instead(program, *args, grid, warmup, **constants):
    ptx, stack = sm90.compiled(program, *args, **constants)
    wide = len(re.findall(r"(?:ld|st)\.global\.v4", ptx))
    results.append({"name": program.__name__, "wide": wide, "STACK": stack})


if __name__ == "__main__":
    JITFunction.run = compile_instead
    for format, dtype, options in [
        ("int4", torch.bfloat16, {}),
        ("int8", torch.float16, {"symmetric": True, "group_dim": 0}),
    ]:
        packing = packing_for(format, (4096, 4096), dtype, **options)
        values, parts = torch.empty(packing.shape, dtype=dtype), packing.zeros("cpu")
        integers.quantize(packing, values, None, parts)
        integers.dequantize(packing, parts, values)
        integers.multiply(packing, values[:1], parts, values[0])
    print(json.dumps(results))

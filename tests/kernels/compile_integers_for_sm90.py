"""Compiles the integer weights' programs for an H100, as they are launched, and prints JSON."""

import json
import re
import subprocess
import tempfile

import torch
import triton
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from dsquant.kernels.packing import packing_for
from dsquant.kernels.triton import integers
from tests.kernels.compile_for_sm90 import TARGET

results = []


def compile_instead(program, *args, grid, warmup, **constants):
    compiler = make_backend(TARGET)
    bind = create_function_from_signature(program.signature, program.params, compiler)
    options, *source = program._pack_args(compiler, constants, *bind(*args, **constants))
    kernel = triton.compile(ASTSource(program, *source), target=TARGET, options=options.__dict__)
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        tool = triton.knobs.nvidia.cuobjdump.path
        usage = subprocess.check_output([tool, "-res-usage", cubin.name], text=True)
    numbers = {key: int(re.search(rf"{key}:(\d+)", usage)[1]) for key in ("STACK", "REG")}
    wide = len(re.findall(r"(?:ld|st)\.global\.v4", kernel.asm["ptx"]))
    results.append({"name": program.__name__, "wide": wide, **numbers})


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

"""Compiles every Triton program for an H100, without one, and prints what came out as JSON."""

import json
import re
import subprocess
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from dsquant.kernels import rules
from dsquant.kernels import triton as backend
from dsquant.kernels.formats import BLOCK_SIZES, Codec
from dsquant.kernels.jobs import Variant

TARGET = GPUTarget("cuda", 90, 32)
TABLE = torch.zeros(4, dtype=torch.int64)


def specialize(program, *args, **constants):
    """As a launch would."""
    compiler, constants = make_backend(TARGET), {**constants, **backend.OPTIONS}
    bind = create_function_from_signature(program.signature, program.params, compiler)
    return program._pack_args(compiler, constants, *bind(TABLE, *args, **constants))


def report(program, *args, **constants):
    options, *source = specialize(program, *args, **constants)
    kernel = triton.compile(ASTSource(program, *source), target=TARGET, options=options.__dict__)
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        tool = triton.knobs.nvidia.cuobjdump.path
        usage = subprocess.check_output([tool, "-res-usage", cubin.name], text=True)
    return {
        "wide_loads": kernel.asm["ptx"].count("ld.global.v"),
        "shuffles": kernel.asm["ptx"].count("shfl."),
        "stack": int(re.search(r"STACK:(\d+)", usage)[1]),
    }


if __name__ == "__main__":
    results, scalars = {}, rules.Scalars(*[0.5] * len(rules.Scalars._fields))
    for rule, bits, dtype, master_bits in [
        (rules.ADAMW, 8, torch.float32, 16),
        (rules.ADAM, 4, torch.bfloat16, 24),
        (rules.ADAMW, 32, torch.float16, 16),
        (rules.ADEMAMIX, 4, torch.bfloat16, 16),
        (rules.LION, 8, torch.float16, 32),
        (rules.SGD, 4, torch.float32, 16),
    ]:
        codecs = tuple(moment.codec(bits) for moment in rule.moments)
        variant = Variant(rule, dtype, dtype, codecs, BLOCK_SIZES.get(bits, 256), master_bits)
        constants, program = backend.update_constants(variant), backend.programs.update
        results[f"update {rule.name} {bits} {dtype}"] = report(program, 3, scalars, -7, **constants)
        other = rules.Scalars(*[1.0] * len(scalars))
        first, second = (
            specialize(program, *args, **constants)[1:]
            for args in [(1, other, 16), (3, scalars, -7)]
        )
        assert first == second, "run-time arguments would cause a compile"
    for codec in (Codec(8, signed=True), Codec(4, signed=False)):
        constants = backend.tile_constants(BLOCK_SIZES[codec.bits])
        for program in (backend.programs.quantize, backend.programs.dequantize):
            results[f"{program.__name__} {codec}"] = report(
                program, CODEC=backend.codecs.constant(codec), **constants
            )
    print(json.dumps(results))

"""Compiles every Triton program for an H100, without one, and prints what came out as JSON."""

import json

import torch

from dsquant.kernels import rules
from dsquant.kernels import triton as backend
from dsquant.kernels.formats import BLOCK_SIZES, Codec
from dsquant.kernels.jobs import Variant
from tests import sm90

TABLE = torch.zeros(4, dtype=torch.int64)


def report(program, *args, **constants):
    ptx, stack = sm90.compiled(program, TABLE, *args, **constants, **backend.OPTIONS)
    return {"wide_loads": ptx.count("ld.global.v"), "shuffles": ptx.count("shfl."), "stack": stack}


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
            sm90.specialize(program, TABLE, *args, **constants)[1:]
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

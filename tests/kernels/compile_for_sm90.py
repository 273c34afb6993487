"""Compiles the programs of optimizer state for an H100, without one, and prints facts as JSON."""

import json

import torch

from dsquant.formats.state import BLOCK_SIZES, Codec
from dsquant.kernels import rules
from dsquant.kernels import triton as backend
from tests import sm90
from tests.kernels.step_code import SCALARS, TABLE, StepCode, count, waits_before_last_load


def facts(code):
    """A value that leaves its thread, other than by the team's shuffles, takes shared memory."""
    return {"spilled": code.spilled, "shared": code.ptx.count(".shared.")}


if __name__ == "__main__":
    results = {}
    for rule, bits, dtype, master_bits in [
        (rules.ADAMW, 8, torch.bfloat16, 16),
        (rules.ADAM, 4, torch.float32, 16),
        (rules.ADAMW, 32, torch.float16, 16),
        (rules.ADEMAMIX, 4, torch.bfloat16, 24),
        (rules.LION, 8, torch.float16, 32),
        (rules.SGD, 4, torch.float32, 16),
        (rules.MUON, 8, torch.float32, 16),
        (rules.DESCENT, 8, torch.bfloat16, 24),
    ]:
        step, other = StepCode(rule, bits, dtype, master_bits), rules.Scalars(*[1.0] * len(SCALARS))
        first, second = (
            sm90.specialize(backend.programs.update, TABLE, *args, **step.constants)[1:]
            for args in [(1, other, 16), (3, SCALARS, -7)]
        )
        results[f"update {rule.name} {bits} {dtype}"] = {
            **facts(step.code),
            "compiles_again": first != second,
            "wide_loads": count(step.aligned, "LDG.E.128"),
            "waits_twice": any(
                map(waits_before_last_load, (step.aligned, step.unaligned_gradient))
            ),
        }
    for codec in (Codec(8, signed=True), Codec(4, signed=False)):
        constants = backend.program_constants(BLOCK_SIZES[codec.bits])
        for program in (backend.programs.quantize, backend.programs.dequantize):
            code = sm90.machine_code(
                program, TABLE, CODEC=backend.codecs.constant(codec), **constants
            )
            results[f"{program.__name__} {codec}"] = facts(code)
    print(json.dumps(results))

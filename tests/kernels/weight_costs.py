"""The weight kernels' machine code for an H100. Run with names of cases, it prints JSON."""

import functools
import itertools
import json
import math
import re
import sys
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import torch
from triton.runtime.jit import JITFunction

from dsquant.formats.minifloats import MXFP4_ABS_MAX, MXFP4_QUEST, ROTATION_SIZES
from dsquant.formats.packing import packing_for
from dsquant.kernels import backends, minifloats
from dsquant.kernels import triton as backend
from dsquant.kernels import weights as weight_kernels
from dsquant.kernels.rotations import rotation_matrix
from dsquant.kernels.triton import integers
from tests import sm90

SIDE = 4096


class Case(NamedTuple):
    call: Callable[[], object]
    bytes: float  # read and written, for each element
    loop: str = "row"  # what the program's loop runs along: "row", "matrix", or "unused"


class Cost(NamedTuple):
    instructions: float  # for each element
    registers: int
    spilled: int
    wide_accesses: int  # global loads and stores of 128 bits
    multiply_adds: float  # for each element


def launches(call):
    """The (program, grid, arguments, constants) of each launch, none of which is run."""
    found = []

    def record(program, *args, grid, warmup, **constants):
        found.append((program, grid, args, constants))

    with (
        mock.patch.object(JITFunction, "run", record),
        mock.patch.object(backends, "_choose", return_value=backend),
    ):
        call()
    return found


def product(format, tokens, shape=(SIDE, SIDE)):
    packing = packing_for(format, shape, torch.bfloat16)
    parts = {name: torch.empty(p.shape, dtype=p.dtype) for name, p in packing.parts.items()}
    weight_kernels.product(packing, torch.empty(tokens, shape[1], dtype=torch.bfloat16), parts, 1)


def _decode(packing):
    weight_kernels.dequantize(packing, packing.zeros("cpu"))


def _round(kind, size, codec=MXFP4_ABS_MAX, mask=False):
    rotation = kind and rotation_matrix(kind, size)
    values = torch.empty(SIDE, SIDE, dtype=torch.bfloat16)
    minifloats.fake_quantize(values, codec, 3.0, rotation, mask=mask)


def cases():
    found = {}
    for format in ("int4", "int8", "int4_zp", "nf4", "mxfp4", "nvfp4"):
        packing = packing_for(format, (SIDE, SIDE), torch.bfloat16)
        packed = packing.nbytes / SIDE**2
        found[f"{format} decode"] = Case(functools.partial(_decode, packing), packed + 2)
        for tokens in () if format == "nf4" else (1, 2, 4, 8):
            call = functools.partial(product, format, tokens)
            found[f"{format} product of {tokens}"] = Case(call, packed)
    columns = packing_for("int4", (SIDE, SIDE), torch.bfloat16, group_dim=0)
    found["int4 decode, Conv1D"] = found["int4 decode"]._replace(call=lambda: _decode(columns))
    found["rounding"] = Case(functools.partial(_round, None, 0), 4)
    for kind, loop in (("hadamard", "unused"), ("gsr", "matrix")):
        for size in ROTATION_SIZES:
            found[f"rounding, {kind} {size}"] = Case(functools.partial(_round, kind, size), 4, loop)
    for size in (32, 128):
        quest = functools.partial(_round, "hadamard", size, MXFP4_QUEST, mask=True)
        found[f"QuEST rounding and mask, hadamard {size}"] = Case(quest, 5, "unused")
    return found


def _jumps(sass):
    """Each branch's position and its target's."""
    position = {address: at for at, (address, _) in enumerate(sass)}
    targets = (re.search(r"\bBRA\b.*0x([0-9a-f]+)$", text) for _, text in sass)
    return [(at, position[int(target[1], 16)]) for at, target in enumerate(targets) if target]


def executed(sass, trips, loop):
    """How often a thread runs each instruction, up to the last exit. Rare paths follow that."""
    end = max(at for at, (_, text) in enumerate(sass) if text.endswith("EXIT")) + 1
    counts, jumps = [1] * end, _jumps(sass)
    for at, target in jumps:
        if target < at < end:
            counts[target : at + 1] = [trips] * (at + 1 - target)
    if loop == "matrix":  # then the longest stretch without a loop that a branch skips is skipped
        skips = [(at + 1, to) for at, to in jumps if at < to and set(counts[at:to]) == {1}]
        start, stop = max(skips, key=lambda skip: skip[1] - skip[0])
        counts[start:stop] = [0] * (stop - start)
    return list(zip(counts, (text for _, text in sass), strict=False))


def _trips(case, constants):
    if case.loop == "row":
        return SIDE // (16 * constants.get("LANES", 1))
    return constants["ROTATION"] // 8 if case.loop == "matrix" else 0


def measure(case):
    ((program, grid, args, constants),) = launches(case.call)
    code = sm90.machine_code(program, *args, **constants)
    threads = math.prod(grid) * 32 * constants.get("num_warps", 4)
    counted = executed(code.sass, _trips(case, constants), case.loop)

    def each_element(opcode):
        return sum(count for count, text in counted if opcode in text) * threads / SIDE**2

    wide = sum(bool(re.search(r"(LD|ST)G\S*\.128", text)) for _, text in code.sass)
    return Cost(each_element(""), code.registers, code.spilled, wide, each_element("FFMA"))


def compiles(format):
    """How many programs serve the products of every count of tokens, at many shapes."""
    shapes = [(1, 64), (7, 576), (16, 1024), (33, 1088), (48, 4096), (9, 11008)]
    variants = set()
    for tokens, shape in itertools.product(range(1, 9), shapes):
        ((program, _, args, constants),) = launches(
            functools.partial(product, format, tokens, shape)
        )
        variants.add(repr(sm90.specialize(program, *args, **constants)[1:]))
    return len(variants)


def _quantize(format, dtype, **options):
    packing = packing_for(format, (SIDE, SIDE), dtype, **options)
    integers.quantize(packing, torch.empty(packing.shape, dtype=dtype), None, packing.zeros("cpu"))


if __name__ == "__main__":
    quantizing = launches(lambda: _quantize("int4", torch.bfloat16))
    quantizing += launches(lambda: _quantize("int8", torch.float16, symmetric=True, group_dim=0))
    quantizing += launches(lambda: _quantize("int8_zp", torch.bfloat16))
    report = {
        "costs": {name: measure(cases()[name])._asdict() for name in sys.argv[1:]},
        "compiles": [compiles(format) for format in ("int4", "mxfp4")],
        "spilled in quantizing": [
            sm90.machine_code(program, *args, **constants).spilled
            for program, _, args, constants in quantizing
        ],
    }
    print(json.dumps(report))

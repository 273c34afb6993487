"""The Triton step's machine code for an H100, and the paths through its loop over tiles."""

import re

import torch

from dsquant.formats.state import BLOCK_SIZES
from dsquant.kernels import rules
from dsquant.kernels import triton as backend
from dsquant.kernels.jobs import Variant
from tests import sm90

TABLE = torch.zeros(4, dtype=torch.int64)
SCALARS = rules.Scalars(*[0.5] * len(rules.Scalars._fields))


def count(path, opcode):
    return sum(opcode in instruction for instruction in path)


def paths(sass, first, last):
    """Every way from the instruction at address `first` to that at `last`, branching forward."""
    path = []
    for address, instruction in sass:
        if address < first:
            continue
        path.append(instruction)
        if address == last:
            yield path
            return
        if jump := re.search(r"BRA .*?(0x\w+)", instruction):
            if address < int(jump[1], 16) <= last:
                yield from (path + rest for rest in paths(sass, int(jump[1], 16), last))
            if instruction.startswith("BRA 0x"):
                return


def waits_before_last_load(path):
    """Whether an instruction reads a loaded register before the last load has been issued."""
    last = max(number for number, instruction in enumerate(path) if "LDG" in instruction)
    loaded = set()
    for instruction in path[: last + 1]:
        written, _, read = instruction.partition(",")
        if loaded & {int(number) for number in re.findall(r"\bR(\d+)", read)}:
            return True
        if load := re.search(r"LDG\.E(?:\.(64|128))?\S* R(\d+)", written):
            loaded.update(range(int(load[2]), int(load[2]) + int(load[1] or 32) // 32))
    return False


class StepCode:
    """Each path is the one that a tile takes when none of its gradients reaches 2."""

    def __init__(self, rule, bits, dtype, master_bits):
        codecs = tuple(moment.codec(bits) for moment in rule.moments)
        variant = Variant(rule, dtype, dtype, codecs, BLOCK_SIZES.get(bits, 256), master_bits)
        self.constants = backend.update_constants(variant) | {"SCALES_GRAD": False}
        program = backend.programs.update
        self.code = sm90.machine_code(program, TABLE, 3, SCALARS, -7, **self.constants)

        sass = self.code.sass
        jumps = ((at, re.search(r"BRA .*?(0x\w+)", text)) for at, text in sass)
        end, start = max((at, int(m[1], 16)) for at, m in jumps if m and int(m[1], 16) < at)
        self.set_up = sum(address < start for address, _ in sass)
        # A branch around the last store makes paths that store less. No whole tile takes them.
        ways = sorted(paths(sass, start, end), key=len)
        loads, stores = (sorted({count(way, kind) for way in ways}) for kind in ("LDG", "STG"))
        vector_stores = max(number for number in stores if number <= loads[0])
        shortest = {(count(way, "LDG"), count(way, "STG")): way for way in reversed(ways)}
        self.aligned = shortest[loads[0], vector_stores]
        self.unaligned_gradient = shortest[loads[1], vector_stores]
        self.unaligned = shortest[loads[-1], stores[-1]]

    def per_element(self, path):
        """With a share of what a program does once, before its tiles."""
        per_tile = len(path) + self.set_up / backend.programs.TILES.value
        return per_tile / backend.tiles.PER_THREAD.value

"""Compiling Triton programs for an H100, without one."""

import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

TARGET = GPUTarget("cuda", 90, 32)


def specialize(program, *args, **constants):
    """As a launch would: the options, and then what tells one compile from another."""
    compiler = make_backend(TARGET)
    bind = create_function_from_signature(program.signature, program.params, compiler)
    return program._pack_args(compiler, constants, *bind(*args, **constants))


class MachineCode(NamedTuple):
    ptx: str
    sass: list[tuple[int, str]]  # each instruction, after its address
    registers: int
    spilled: int  # bytes


def machine_code(program, *args, **constants):
    options, *source = specialize(program, *args, **constants)
    kernel = triton.compile(ASTSource(program, *source), target=TARGET, options=options.__dict__)
    tools = triton.knobs.nvidia
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([tools.cuobjdump.path, "-res-usage", cubin.name], text=True)
        finds_nvdisasm = {"PATH": str(Path(tools.nvdisasm.path).parent)}
        listing = subprocess.check_output(
            [tools.cuobjdump.path, "-sass", cubin.name], text=True, env=finds_nvdisasm
        )
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?) *;", listing)
    sass = [(int(address, 16), text) for address, text in lines]
    registers, spilled = (int(re.search(rf"{key}:(\d+)", usage)[1]) for key in ("REG", "STACK"))
    return MachineCode(kernel.asm["ptx"], sass, registers, spilled)

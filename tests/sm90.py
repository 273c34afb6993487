"""Compiling Triton programs for an H100, without one."""

import re
import subprocess
import tempfile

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


def compiled(program, *args, **constants):
    """The PTX, and the bytes that are spilled."""
    options, *source = specialize(program, *args, **constants)
    kernel = triton.compile(ASTSource(program, *source), target=TARGET, options=options.__dict__)
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        tool = triton.knobs.nvidia.cuobjdump.path
        usage = subprocess.check_output([tool, "-res-usage", cubin.name], text=True)
    return kernel.asm["ptx"], int(re.search(r"STACK:(\d+)", usage)[1])

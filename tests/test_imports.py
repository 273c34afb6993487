"""The package's imports keep to docs/developers/architecture.md."""

import ast
import functools
import graphlib

from tests.support import ROOT

# Imports point down this list.
LAYERS = [
    {"__main__", "run"},
    {"cli"},
    {"checkpoint.convert"},
    {""},
    {"hf"},
    {"deepspeed"},
    {"import_hooks"},
    {"checkpoint", "observers"},
    {"optim", "weights"},
    {"fsdp"},
    {"tensors"},
    {"kernels"},
    {"formats"},
    {"config"},
    {"utils"},
    {"errors", "moved"},
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}
KNOWN_IN = {
    "deepspeed": ("deepspeed", "checkpoint.convert.zero", "cli.train.deepspeed_engine"),
    "torch.distributed.fsdp": ("fsdp", "cli.train"),
    "transformers": ("hf",),
    "accelerate": ("hf",),
    "peft": ("hf",),
    "triton": ("kernels",),
}
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "dsquant").rglob("*.py")
}


@functools.cache
def imported_by(module):
    return list(_imports(module))


def _imports(module):
    """Also inside functions and under TYPE_CHECKING, where a circle would hide."""
    for node in ast.walk(ast.parse(MODULES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                yield name if name in MODULES or node.module not in MODULES else node.module


def is_within(name, package):
    return f"{name}.".startswith(f"{package}.")


def depth(module):
    return DEPTH[max((p for p in DEPTH if is_within(module, f"dsquant.{p}")), key=len, default="")]


def test_imports_point_down():
    upward = [
        (module, name)
        for module in MODULES
        for name in imported_by(module)
        if name in MODULES and depth(name) < depth(module)
    ]
    assert not upward


def test_there_is_no_import_circle():
    graph = {module: set(imported_by(module)) for module in MODULES}
    order = list(graphlib.TopologicalSorter(graph).static_order())  # raises, naming a circle
    assert order.index("dsquant.optim.base") < order.index("dsquant")


def test_each_engine_is_known_in_its_own_folders():
    for module in MODULES:
        for library, folders in KNOWN_IN.items():
            if any(is_within(name, library) for name in imported_by(module)):
                assert any(is_within(module, f"dsquant.{each}") for each in folders), module

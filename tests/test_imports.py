"""The package's imports keep to docs/architecture.md."""

import ast

from tests.support import ROOT

LAYERS = [
    {"__main__", "run"},
    {"cli"},
    {"recipes", "plan", "doctor"},
    {"__init__"},
    {"deepspeed", "fsdp", "hf"},
    {"convert", "observers", "deepspeed_import"},
    {"optim", "weights"},
    {"tensors"},
    {"kernels"},
    {"collectives"},
    {"config", "syntax", "textfiles", "swapping", "heap", "integrity", "locking"},
    {"log", "errors"},
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}
HOMES = {
    "deepspeed": "deepspeed",
    "torch.distributed.fsdp": "fsdp",
    "transformers": "hf",
    "accelerate": "hf",
    "peft": "hf",
    "triton": "kernels",
}


def imports():
    for path in (ROOT / "dsquant").rglob("*.py"):
        owner = path.relative_to(ROOT / "dsquant").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((path, owner, prefix + alias.name) for alias in node.names)


def test_imports_point_down():
    for path, owner, name in imports():
        package, part, *_ = *name.split("."), ""
        if package == "dsquant":
            assert DEPTH[owner] <= DEPTH.get(part, DEPTH["__init__"]), (path, name)


def test_each_engine_is_known_in_one_folder():
    for path, owner, name in imports():
        for library, home in HOMES.items():
            assert owner == home or not f"{name}.".startswith(f"{library}."), (path, name)

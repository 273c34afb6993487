"""Names that released pickles and programs use, and where each is now."""

import importlib
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Under "dsquant.". A name that has no entry of its own follows its module.
MOVED = {
    "kernels.formats": "formats.state",
    "kernels.fp4": "formats.fp4",
    "kernels.integers": "formats.integers",
    "kernels.packing": "formats.packing",
    "optim.base.Identity": "optim.state.keeper:ParameterInfo",
    "optim.options": "optim.build.arguments",
    "weights.carrier": "weights.flat_parameter",
}


def forward(module: str) -> Callable[[str], Any]:
    """A `__getattr__` for a module that has moved, or that has lost names."""
    old = module.removeprefix("dsquant.")

    def find(name: str) -> Any:
        new = MOVED.get(f"{old}.{name}") or (old in MOVED and f"{MOVED[old]}:{name}")
        if not new or name.startswith("__"):
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        home, _, attribute = new.partition(":")
        found = importlib.import_module(f"dsquant.{home}")
        return getattr(found, attribute) if attribute else found

    return find


class _MovedModules:
    """The finder and the loader of modules that are gone."""

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        is_moved = name.startswith("dsquant.") and name.removeprefix("dsquant.") in MOVED
        return ModuleSpec(name, self) if is_moved else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = forward(module.__name__)


sys.meta_path.append(_MovedModules())

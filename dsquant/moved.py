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
# Fields of `kernels.rules.Scalars`, which a subclass of an optimizer fills in.
RENAMED_FIELDS = {
    **{f"rate{k}": f"one_minus_beta{k}" for k in (1, 2, 3)},
    **{f"slack{k}": f"{nth}_tolerance" for k, nth in enumerate(("first", "second", "third"), 1)},
    "step1": "step_size",
    "step3": "slow_step_size",
    "unbias2": "inverse_root_bias",
    "own_size3": "slow_error_weight",
    "grad_step": "nesterov_step_size",
}


def keep_old_fields(named_tuple: Any) -> Any:
    """A class decorator: the old names still work as keywords and as attributes."""

    def translating(method: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **fields: method(
            *args, **{RENAMED_FIELDS.get(name, name): value for name, value in fields.items()}
        )

    named_tuple.__new__ = translating(named_tuple.__new__)
    named_tuple._replace = translating(named_tuple._replace)
    for old, new in RENAMED_FIELDS.items():
        setattr(named_tuple, old, getattr(named_tuple, new))
    return named_tuple


def forward(module: str) -> Callable[[str], Any]:
    """A `__getattr__` for a module that has moved, or that has lost names."""
    old = module.removeprefix("dsquant.")

    def find(name: str) -> Any:
        new = MOVED.get(f"{old}.{name}") or (old in MOVED and f"{MOVED[old]}:{name}")
        if not new or name.startswith("__"):
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        module_name, _, attribute = new.partition(":")
        found = importlib.import_module(f"dsquant.{module_name}")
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

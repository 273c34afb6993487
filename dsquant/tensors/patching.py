"""Wrapping a function of PyTorch's that a later release may rename."""

import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt


def wrap(module: ModuleType, name: str, wrapper: Callable[..., Any], otherwise: str) -> None:
    """This runs inside an import, which must not fail. `otherwise` is what goes wrong unwrapped."""
    try:
        wrapt.wrap_function_wrapper(module, name, wrapper)
    except AttributeError:
        warnings.warn(
            f"dsquant does not know this PyTorch, which has no {module.__name__}.{name}, so "
            f"{otherwise}. Update dsquant, or go back to an older PyTorch.",
            RuntimeWarning,
            stacklevel=1,
        )

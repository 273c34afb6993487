"""Joining DeepSpeed's private functions."""

import functools
from collections.abc import Callable
from typing import Any

Method = Callable[..., Any]


def route(owner: Any, name: str, wrapper: Method) -> None:
    """Send a class's method or a module's function through wrapper(original, *args, **kwargs)."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def routed(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, routed)

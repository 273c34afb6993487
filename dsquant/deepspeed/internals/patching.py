"""Joining DeepSpeed's private functions."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from dsquant.collectives import gather_objects
from dsquant.errors import DSQuantError

Method = Callable[..., Any]


def route(owner: Any, name: str, wrapper: Method) -> None:
    """Send a class's method or a module's function through wrapper(original, *args, **kwargs)."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def routed(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, routed)


@contextlib.contextmanager
def on_every_rank(group: Any) -> Iterator[None]:
    """Raise one rank's error on all, which would otherwise wait for it in the next collective."""
    own: DSQuantError | None = None
    try:
        yield
    except DSQuantError as error:
        own = error
    errors = gather_objects(own, group)
    if own is not None:
        raise own
    for rank, other in enumerate(errors):
        if other is not None:
            raise type(other)(f"on rank {rank}: {other}")

"""The top-level "dsquant" block of a DeepSpeed config."""

import functools
from collections.abc import Callable
from typing import Any

from dsquant.deepspeed import internals
from dsquant.errors import ConfigError


@functools.cache
def install() -> None:
    internals.wrap("check", _check)


def _check(original: Callable[..., Any], engine: Any) -> None:
    if "dsquant" in engine.config:
        raise ConfigError(
            'this version reads no "dsquant" block. Name the optimizer instead: '
            '"optimizer": {"type": "DSQuantAdamW", "params": {"bits": 8}}'
        )
    original(engine)

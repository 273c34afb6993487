"""Joining DeepSpeed once a program imports it, so that any import of dsquant is enough."""

import contextlib
import importlib
import os
from collections.abc import Callable, Mapping
from typing import Any

import wrapt
from packaging.specifiers import SpecifierSet

from dsquant.config import read_config
from dsquant.errors import ConfigError, UnsupportedError
from dsquant.optim import standin

SUPPORTED_VERSIONS = ">=0.20.3,<0.21"


def join_when_imported() -> None:
    """DeepSpeed alone would pass over a "dsquant" block, and train in float32 without a word."""
    wrapt.register_post_import_hook(_join, "deepspeed")


def check_version(version: str) -> None:
    if not _is_supported(version):
        raise UnsupportedError(
            f"dsquant works with DeepSpeed {SUPPORTED_VERSIONS}, and {version} is installed. "
            f"Run: pip install 'deepspeed{SUPPORTED_VERSIONS}'"
        )


def _is_supported(version: str) -> bool:
    return SpecifierSet(SUPPORTED_VERSIONS).contains(version, prereleases=True)


def _join(deepspeed: Any) -> None:
    # A folder of that name in the working directory can be imported too.
    if not hasattr(deepspeed, "DeepSpeedConfig"):
        return
    if _is_supported(deepspeed.__version__):
        importlib.import_module("dsquant.deepspeed")
        return

    def refuse_our_keys(original: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
        config = args[0] if args else kwargs.get("config")
        if isinstance(config, str | os.PathLike):
            with contextlib.suppress(ConfigError):  # DeepSpeed says what is wrong with it
                config = read_config(config)
        if isinstance(config, Mapping) and standin.is_asked_for(config):
            check_version(deepspeed.__version__)
        return original(*args, **kwargs)

    # Every version parses its config here, so only the jobs that ask for dsquant are stopped.
    wrapt.wrap_function_wrapper(deepspeed.DeepSpeedConfig, "__init__", refuse_our_keys)

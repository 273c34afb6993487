"""Any import of dsquant is enough for a DeepSpeed job that asks for dsquant.

`dsquant.deepspeed` changes how every job reads its config, swaps and treats "weight_quantization".
So it is imported only once DeepSpeed is handed a config, an optimizer or a model of ours.
"""

import contextlib
import functools
import importlib
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
import wrapt
from packaging.specifiers import SpecifierSet

from dsquant.config import read_config, refuse_near_miss
from dsquant.errors import ConfigError, UnsupportedError
from dsquant.optim.base import QuantizedOptimizer
from dsquant.optim.build import replace
from dsquant.weights.layers import packed_slots

SUPPORTED_VERSIONS = ">=0.20.3,<0.21"
_PATCHES = "dsquant.deepspeed"


def join_when_imported() -> None:
    """DeepSpeed alone would pass over a "dsquant" block, and train in float32 without a word."""
    wrapt.register_post_import_hook(_watch, "deepspeed")


def check_version(version: str) -> None:
    if not _is_supported(version):
        raise UnsupportedError(
            f"dsquant works with DeepSpeed {SUPPORTED_VERSIONS}, and {version} is installed. "
            f"Run: pip install 'deepspeed{SUPPORTED_VERSIONS}'"
        )


def _is_supported(version: str) -> bool:
    return SpecifierSet(SUPPORTED_VERSIONS).contains(version, prereleases=True)


def _watch(deepspeed: Any) -> None:
    # A folder of that name in the working directory can be imported too.
    if not hasattr(deepspeed, "DeepSpeedConfig"):
        return
    # Every version parses its config here, so an unsupported one stops only the jobs that ask.
    _join_in(deepspeed.DeepSpeedConfig, "__init__", lambda _, config=None, *a, **k: _asks(config))
    if _is_supported(deepspeed.__version__):
        _join_in(deepspeed, "load_ds_config", _asks)  # how `initialize` reads a file
        _join_in(deepspeed.zero.Init, "__init__", _is_given_ours)
        _join_in(deepspeed.DeepSpeedEngine, "__init__", _is_given_ours)
        wrapt.wrap_function_wrapper(deepspeed.DeepSpeedEngine, "_configure_optimizer", _try_factory)


def _join_in(owner: Any, name: str, is_wanted: Callable[..., bool]) -> None:
    """Have a function import our patches, if `is_wanted` says so of its arguments."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def watched(*args: Any, **kwargs: Any) -> Any:
        if _PATCHES in sys.modules or not is_wanted(*args, **kwargs):
            return original(*args, **kwargs)
        check_version(sys.modules["deepspeed"].__version__)
        importlib.import_module(_PATCHES)
        return getattr(owner, name)(*args, **kwargs)  # anew, since it may be patched now

    setattr(owner, name, watched)


def _try_factory(original: Callable[..., Any], engine: Any, args: Any, kwargs: Any) -> Any:
    """Whether a callable that was passed as the optimizer makes one of ours shows only here."""
    if _PATCHES in sys.modules or not callable(args[0]):
        return original(*args, **kwargs)
    factory, parameters = args
    optimizer = factory(parameters)
    if isinstance(optimizer, QuantizedOptimizer):
        importlib.import_module(_PATCHES)
        original = engine._configure_optimizer
    return original(lambda _: optimizer, parameters)


def _asks(config: Any) -> bool:
    if isinstance(config, str | os.PathLike):
        with contextlib.suppress(ConfigError):  # DeepSpeed reads it, or says what is wrong with it
            config = read_config(config)
    if not isinstance(config, Mapping):
        return False
    for key in config:
        refuse_near_miss(key, ["dsquant"], "the DeepSpeed config")
    return replace.is_asked_for(config)


def _is_given_ours(_self: Any, *args: Any, **kwargs: Any) -> bool:
    return any(
        isinstance(given, QuantizedOptimizer)
        or (isinstance(given, torch.nn.Module) and bool(packed_slots(given)))
        for given in (*args, *kwargs.values())
    )

"""Finds the DeepSpeed jobs that use dsquant. DeepSpeed alone would ignore a "dsquant" block.

DeepSpeed has no plugin hook, so five of its entry points are wrapped. For any other job they only
look at the arguments. This module is outside `dsquant.deepspeed`, since importing that package
needs DeepSpeed, and hands "weight_quantization" to dsquant.
"""

import contextlib
import functools
import importlib
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import torch
import wrapt

from dsquant.config import read_config, refuse_near_miss
from dsquant.errors import ConfigError
from dsquant.optim.base import QuantizedOptimizer
from dsquant.optim.build import replace
from dsquant.weights.layers import packed_slots

Method = Callable[..., Any]

# True while an engine or a zero.Init is being made for a job that uses dsquant.
IN_OUR_SET_UP = ContextVar("in_dsquant_set_up", default=False)
PARAMETER_NAME = "dsquant_name"  # an attribute of the parameters that dsquant has partitioned


def install() -> None:
    wrapt.register_post_import_hook(_wrap_entry_points, "deepspeed")


def wrap(owner: Any, name: str, wrapper: Method) -> None:
    """Send a class's method or a module's function through wrapper(original, *args, **kwargs)."""
    original = getattr(owner, name)
    setattr(owner, name, functools.wraps(original)(lambda *a, **k: wrapper(original, *a, **k)))


@contextlib.contextmanager
def our_set_up() -> Iterator[Any]:
    """Yields `dsquant.deepspeed.jobs`, which installs the patches that a job needs."""
    token = IN_OUR_SET_UP.set(True)
    try:
        yield importlib.import_module("dsquant.deepspeed.jobs")
    finally:
        IN_OUR_SET_UP.reset(token)


def _wrap_entry_points(deepspeed: Any) -> None:
    if not hasattr(deepspeed, "DeepSpeedConfig"):  # a folder of that name in the working directory
        return
    wrap(deepspeed.DeepSpeedConfig, "__init__", _parse_config)
    wrap(deepspeed.zero.Init, "__init__", _make_init)
    wrap(deepspeed.DeepSpeedEngine, "__init__", _make_engine)
    wrap(deepspeed.DeepSpeedEngine, "_configure_optimizer", _call_factory)
    if hasattr(deepspeed, "load_ds_config"):  # without it, DeepSpeedConfig reads the file
        wrap(deepspeed, "load_ds_config", lambda original, config: original(_read_if_ours(config)))


def _parse_config(original: Method, parsed: Any, config: Any, *args: Any, **kwargs: Any) -> None:
    if _asks(config := _read_if_ours(config)):
        with our_set_up() as jobs:
            config = jobs.checked_config(config)
    original(parsed, config, *args, **kwargs)


def _make_init(original: Method, init: Any, module: Any = None, *args: Any, **kwargs: Any) -> None:
    config = _read(
        kwargs.get("config") or kwargs.get("config_dict_or_path", next(iter(args[4:]), None))
    )
    if not (IN_OUR_SET_UP.get() or _asks(config) or _is_ours(module)):
        return original(init, module, *args, **kwargs)  # type: ignore[no-any-return]
    with our_set_up() as jobs:
        jobs.join_init(module, config if isinstance(config, Mapping) else {})
        original(init, module, *args, **kwargs)


def _make_engine(original: Method, engine: Any, *args: Any, **kwargs: Any) -> None:
    config = kwargs.get("config")
    if not isinstance(config, Mapping):  # a path, in versions without load_ds_config
        config = getattr(kwargs.get("config_class"), "_param_dict", config)
    given = dict(zip(("args", "model", "optimizer"), args, strict=False)) | kwargs
    if not (_asks(config) or _is_ours(given["model"]) or _is_ours(given.get("optimizer"))):
        return original(engine, *args, **kwargs)  # type: ignore[no-any-return]
    with our_set_up() as jobs:
        if (checked := jobs.checked_config(config)) is not config:  # it was parsed as another job's
            parse, mesh = type(kwargs["config_class"]), kwargs.get("mesh_device")
            kwargs["config_class"] = parse(checked, kwargs.get("mpu"), mesh_device=mesh)
        jobs.join_engine(engine, given["model"], checked)
        original(engine, *args, **kwargs | {"config": checked})


def _call_factory(
    original: Method, engine: Any, client_optimizer: Any, model_parameters: Any
) -> None:
    """Only here does it show whether a callable that was passed as the optimizer makes ours."""
    if not callable(client_optimizer):
        return original(engine, client_optimizer, model_parameters)  # type: ignore[no-any-return]
    optimizer = client_optimizer(model_parameters)
    if not _is_ours(optimizer):
        return original(engine, lambda _: optimizer, model_parameters)  # type: ignore[no-any-return]
    if not isinstance(engine.config, Mapping):
        engine.config = engine._config._param_dict
    with our_set_up() as jobs:
        jobs.join_engine(engine, engine.module, engine.config)
        engine._configure_optimizer(lambda _: optimizer, model_parameters)  # now with the patches


def _read(source: Any) -> Any:
    if isinstance(source, str | os.PathLike):
        with contextlib.suppress(ConfigError):  # DeepSpeed reads it, or says what is wrong with it
            return read_config(source)
    return source


def _read_if_ours(source: Any) -> Any:
    if not isinstance(source, str | os.PathLike):
        return source
    is_yaml = str(source).endswith((".yaml", ".yml"))  # which DeepSpeed cannot read
    if not (_asks(_read(source)) or (is_yaml and "dsquant.deepspeed" in sys.modules)):
        return os.fspath(source)
    with our_set_up() as jobs:
        return jobs.checked_config(read_config(source))


def _asks(config: Any) -> bool:
    if not isinstance(config, Mapping):
        return False
    for key in config:
        refuse_near_miss(key, ["dsquant"], "the DeepSpeed config")
    handed_over = "weight_quantization" in config and "dsquant.deepspeed" in sys.modules
    return handed_over or replace.is_asked_for(config)


def _is_ours(given: Any) -> bool:
    if isinstance(given, torch.nn.Module):
        named = any(hasattr(param, PARAMETER_NAME) for param in given.parameters())
        return named or bool(packed_slots(given))
    return isinstance(given, QuantizedOptimizer)

"""Slips in a DeepSpeed config. DeepSpeed passes over those at the top level without a word."""

import inspect
import warnings
from collections.abc import Collection, Mapping
from typing import Any

from dsquant.config import (
    refuse_near_miss,
    refuse_unknown_keys,
    require_known,
    unknown_name,
    without_auto,
)
from dsquant.deepspeed.config import config_keys
from dsquant.errors import ConfigError


def refuse_misspelt_keys(config: Mapping[str, Any], where: str, own: Collection[str] = ()) -> None:
    """`own` are the caller's top-level keys. Other programs' keys are let be."""
    decisive = (*config_keys.DECISIVE_KEYS, "dsquant", *own)
    for key in config:
        is_commented_out = str(key).startswith(("_", "#", "//"))
        if is_commented_out or key in decisive or key in config_keys.OTHER_KEYS:
            continue
        refuse_near_miss(key, decisive, where)
        try:
            refuse_near_miss(key, config_keys.OTHER_KEYS, where)
        except ConfigError as harmless:
            warnings.warn(str(harmless), stacklevel=2)
    given = without_auto(config)  # which DeepSpeed drops before it looks at the keys
    for key, schema in config_keys.SCHEMAS.items():
        refuse_unknown_keys(schema, given.get(key), f"{where}: {key}")
    if isinstance(scheduler := config.get("scheduler"), Mapping):
        _check_scheduler(scheduler, f"{where}: scheduler")


def _check_scheduler(block: Mapping[str, Any], where: str) -> None:
    for key in block:
        refuse_near_miss(key, ("type", "params"), where)
    name, settings, classes = block.get("type"), block.get("params"), config_keys.schedulers()
    if name is None:
        return
    if not isinstance(name, str) or name not in classes:
        raise unknown_name("type", name, classes, where)
    known = inspect.signature(classes[name]).parameters.keys() - {"optimizer"}
    require_known(settings if isinstance(settings, Mapping) else (), known, f"{where}.params")

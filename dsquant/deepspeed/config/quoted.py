"""Numbers and booleans in quotes. DeepSpeed fails on the former, and takes "false" for true."""

from collections.abc import Mapping
from typing import Any

from dsquant.config import syntax
from dsquant.deepspeed.config import config_keys

# Mostly names, which may look like numbers. Their readers convert the rest themselves.
_BLOCKS_OF_NAMES = ("comet", "csv_monitor", "tensorboard", "wandb", "weight_quantization")
_BLOCKS = {*config_keys.DECISIVE_KEYS, *config_keys.OTHER_KEYS}.difference(_BLOCKS_OF_NAMES)
# The endings of the keys that hold paths and names.
_TEXT_KEYS = (
    *("_path", "_dir", "_file", "name", "names", "suffixes", "modules"),
    *("pattern", "patterns", "float32", "no_decay"),
)


def unquoted(config: Mapping[str, Any]) -> Any:
    """With DeepSpeed's own keys converted. A config that needs no change is returned itself."""
    plain = {key: _unquoted(value) if key in _BLOCKS else value for key, value in config.items()}
    return config if plain == config else plain


def _unquoted(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {
            key: inner if str(key).endswith(_TEXT_KEYS) else _unquoted(inner)
            for key, inner in value.items()
        }
    return list(map(_unquoted, value)) if isinstance(value, list) else syntax.unquoted(value)

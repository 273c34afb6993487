"""A "dsquant" block under `deepspeed_config` in the YAML file of `accelerate launch`."""

import functools
import os
from typing import Any

import psutil

from dsquant.config import read_config
from dsquant.errors import ConfigError

_FLAGS = ("--config_file", "--config-file")


def block() -> Any:
    """The launcher tells its ranks that section's keys, but neither their values nor the file."""
    keys = os.environ.get("ACCELERATE_CONFIG_DS_FIELDS", "").split(",")
    return _read_from_launcher() if "dsquant" in keys else None


@functools.cache
def _read_from_launcher() -> Any:
    from accelerate.commands.config.config_args import default_config_file

    command = psutil.Process(os.getppid()).cmdline()
    words = [part for word in command for part in word.split("=", 1)]
    if any("accelerate" in word for word in words[:3]):
        flag = next((at for at, word in enumerate(words) if word in _FLAGS), None)
        path = default_config_file if flag is None else words[flag + 1]
        path = os.path.join(psutil.Process(os.getppid()).cwd(), path)
        launched = read_config(path, yaml_by_default=True)
        if "dsquant" in (section := launched.get("deepspeed_config") or {}):
            return section["dsquant"]
    raise ConfigError(
        'accelerate\'s config has a "dsquant" block, which this rank cannot find, since '
        "`accelerate launch` did not start it directly. Move the block to a deepspeed_config_file, "
        "or remove it and run `-m dsquant.run --bits 8 SCRIPT`."
    )

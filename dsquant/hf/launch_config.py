"""A "dsquant" block under `deepspeed_config` in the YAML file of `accelerate launch`."""

import functools
import os
from itertools import pairwise
from typing import Any

import psutil

from dsquant.config import read_config
from dsquant.errors import ConfigError


def block() -> Any:
    """The launcher passes on only that section's keys, so its command line must give the file."""
    keys = os.environ.get("ACCELERATE_CONFIG_DS_FIELDS", "").split(",")
    return _read_from_launcher() if "dsquant" in keys else None


@functools.cache
def _read_from_launcher() -> Any:
    from accelerate.commands.config.config_args import default_config_file

    launcher = psutil.Process(os.getppid())
    words = [part for word in launcher.cmdline() for part in word.split("=", 1)]
    if any("accelerate" in word for word in words[:3]):
        paths = (b for a, b in pairwise(words) if a in ("--config_file", "--config-file"))
        path = os.path.join(launcher.cwd(), next(paths, default_config_file))
        launched = read_config(path, yaml_by_default=True)
        if "dsquant" in (section := launched.get("deepspeed_config") or {}):
            return section["dsquant"]
    raise ConfigError(
        'accelerate\'s config has a "dsquant" block, which this rank cannot find, since '
        "`accelerate launch` did not start it directly. Move the block to a deepspeed_config_file, "
        "or remove it and run `-m dsquant.run --bits 8 SCRIPT`."
    )

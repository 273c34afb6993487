"""The keys of a DeepSpeed config that the recipe cannot change on a resume.

A checkpoint restores the learning rate, the scheduler's position and the loss scaler. An edit to
them would be ignored or make the rate jump, so the config is compared with the checkpoint's.
"""

import inspect
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dsquant.deepspeed.config import block, config_keys
from dsquant.errors import CheckpointError

_LOSS_SCALER = (
    *("loss_scale", "initial_scale_power", "loss_scale_window"),
    *("hysteresis", "consecutive_hysteresis", "min_loss_scale"),
)
_MASTER_WEIGHTS = {
    "fp16": ("fp16_master_weights_and_grads",),
    "bf16": ("bf16_master_weights_and_grads", "bf16_optimizer_states"),
}


def require_kept(saved: Mapping[str, Any], config: Mapping[str, Any], folder: Path) -> None:
    old, new = (json.loads(json.dumps(_kept(each), default=str)) for each in (saved, config))
    for key, value in new.items():
        if (before := old.get(key, value)) != value:
            problem = f"{folder} was trained with {key} {before}, and this run has {value}"
            if key == "scheduler.params.total_num_steps":
                problem += f'. "auto" stands for --steps: write {before} to keep the schedule'
            raise CheckpointError(problem)


def _kept(config: Mapping[str, Any]) -> dict[str, Any]:
    """Defaults are filled in, so that spelling one out does not count as a change."""
    scheduler = config.get("scheduler") or {}
    kept = {"scheduler.type": (name := scheduler.get("type"))}
    if name:
        arguments = list(inspect.signature(config_keys.schedulers()[name]).parameters.values())
        for argument in arguments[1:]:
            value = (scheduler.get("params") or {}).get(argument.name, argument.default)
            kept[f"scheduler.params.{argument.name}"] = value
    for kind, keys in _MASTER_WEIGHTS.items():
        given = config.get(kind) or (config.get("bfloat16") if kind == "bf16" else None) or {}
        parsed = config_keys.SCHEMAS[kind](**given)
        if parsed.enabled:
            for key in keys + _LOSS_SCALER * (kind == "fp16"):
                kept[f"{kind}.{key}"] = getattr(parsed, key)
    # The engine applies these to the frozen weights, after the recipe has taken their checksum.
    by_layer = {key: each.arguments() for key, each in block.read_post_init(config).items()}
    at_init = block.read_initialization(config)
    kept["weight_quantization.post_init_quant"] = by_layer
    kept["weight_quantization.quantized_initialization"] = at_init and at_init.arguments()
    return kept

"""Trainer with an "optimizer" in the DeepSpeed config, to which it gives a single group."""

from collections.abc import Callable
from typing import Any

import wrapt

from dsquant.errors import ConfigError
from dsquant.optim.build import registry, replace
from dsquant.utils import log


def install(integration: Any) -> None:
    wrapt.wrap_function_wrapper(integration, "deepspeed_optim_sched", _split)


def _split(original: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    optimizer, scheduler = original(*args, **kwargs)
    trainer, config = args[0], args[1].config
    if "optimizer" not in config:
        return optimizer, scheduler
    passed = trainer.optimizer_cls_and_kwargs
    if passed and passed[0].__module__.startswith("dsquant."):
        raise ConfigError(
            'Trainer ignores optimizer_cls_and_kwargs if the DeepSpeed config has an "optimizer". '
            'Remove one of the two; "dsquant": {"optimizer": {"bits": 8}} quantizes the config\'s.'
        )
    if replace.is_asked_for(config):
        optimizer.params = _groups(trainer, config, optimizer.params)
    return optimizer, scheduler


def _groups(trainer: Any, config: dict[str, Any], params: list[Any]) -> list[Any]:
    """The two groups that Trainer makes for an optimizer of its own."""
    from dsquant.deepspeed.config import block
    from dsquant.deepspeed.optimizer import stock

    ours, request = stock.block_to_build(config), block.read_optimizer(config)
    if not ours or not registry.check(ours).defaults["weight_decay"]:
        return params
    if request is None:  # a second group would shut out the checkpoints that such jobs have
        if trainer.is_world_process_zero() and not (ours.get("params") or {}).get("groups"):
            log.announce(
                'norms and biases have weight decay too; "dsquant": {"optimizer": {}} exempts them'
            )
        return params
    if not request.no_decay_split:
        return params
    names = set(trainer.get_decay_parameter_names(trainer.model))
    decayed = {param for name, param in trainer.model.named_parameters() if name in names}
    groups: list[dict[str, Any]] = [
        {"params": [param for param in params if param in decayed]},
        {"params": [param for param in params if param not in decayed], "weight_decay": 0.0},
    ]
    if groups[1]["params"] and trainer.is_world_process_zero():
        log.announce(
            'the "dsquant" block takes weight decay off norms and biases; '
            '"no_decay_split": false keeps it'
        )
    return [group for group in groups if group["params"]]

"""Weight decay under Trainer, when the optimizer comes from the DeepSpeed config."""

from collections.abc import Callable
from typing import Any

import wrapt

from dsquant.errors import ConfigError
from dsquant.optim.build import registry, replace
from dsquant.utils import log


def install(integration: Any) -> None:
    wrapt.wrap_function_wrapper(integration, "deepspeed_optim_sched", _with_groups)


def _with_groups(original: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    """Wraps `deepspeed_optim_sched`, whose single group would decay norms and biases too."""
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
    say = log.announce if trainer.is_world_process_zero() else lambda _: None
    # Without a block the job keeps its one group, or its checkpoints would no longer load.
    if request is None and not (ours.get("params") or {}).get("groups"):
        say('norms and biases have weight decay too; "dsquant": {"optimizer": {}} exempts them')
    if request is None or not request.no_decay_split:
        return params
    names = set(trainer.get_decay_parameter_names(trainer.model))
    decayed = {param for name, param in trainer.model.named_parameters() if name in names}
    groups: list[dict[str, Any]] = [{"params": [param for param in params if param in decayed]}]
    if exempt := [param for param in params if param not in decayed]:
        groups.append({"params": exempt, "weight_decay": 0.0})
        say(
            'the "dsquant" block takes weight decay off norms and biases; '
            '"no_decay_split": false keeps it'
        )
    return [group for group in groups if group["params"]]

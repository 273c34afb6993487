"""fp16 without ZeRO, where DeepSpeed divides the gradients by a scale that it has not applied."""

from typing import Any

import torch

from dsquant.deepspeed.patching import Method, Patches
from dsquant.optim.base import QuantizedOptimizer

PATCHES = Patches(
    when=lambda engine: (
        isinstance(engine.basic_optimizer, QuantizedOptimizer)
        and engine.fp16_enabled()
        and not engine.zero_optimization()
    ),
    needs={"deepspeed.runtime.fp16.unfused_optimizer.FP16_UnfusedOptimizer": "loss_scale"},
)


@PATCHES.wraps("Engine.backward")
def _scale_loss(
    original: Method, engine: Any, loss: torch.Tensor, *args: Any, **kwargs: Any
) -> Any:
    """The gradients would be too small by the loss scale, so clipping would never act."""
    with loss.register_hook(lambda grad: grad * engine.optimizer.loss_scale):
        return original(engine, loss, *args, **kwargs)

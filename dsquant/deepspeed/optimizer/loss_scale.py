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
    original: Method,
    engine: Any,
    loss: torch.Tensor,
    retain_graph: bool = False,
    scale_wrt_gas: bool = True,
) -> Any:
    """The gradients would be too small by the loss scale, so clipping would never act.

    The loss's gradient is set, and not multiplied, so it stays right if DeepSpeed scales it too.
    """
    micro_batches = engine.gradient_accumulation_steps() if scale_wrt_gas else 1
    scale = torch.tensor(engine.optimizer.loss_scale / micro_batches)
    with loss.register_hook(lambda grad: scale.to(grad).expand_as(grad)):
        return original(engine, loss, retain_graph=retain_graph, scale_wrt_gas=scale_wrt_gas)

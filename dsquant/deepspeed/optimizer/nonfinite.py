"""Keeping NaN out of the weights in the set-ups where DeepSpeed does not look for it."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch

from dsquant.deepspeed import compat
from dsquant.deepspeed.patching import overriding
from dsquant.deepspeed.weights import partitions


@contextlib.contextmanager
def skipping(engine: Any) -> Iterator[None]:
    """Around `engine.step()`. In float32 without ZeRO, the engine would apply any gradient."""
    optimizer = engine.optimizer
    if engine.is_gradient_accumulation_boundary():
        compat.check_gradients(engine)
    is_unchecked = optimizer is engine.basic_optimizer and not engine.torch_autocast_z0_gradscaler
    if not is_unchecked or not engine.is_gradient_accumulation_boundary():
        yield
        return
    # They are reduced already, so every rank finds the same.
    gradients = [param.grad for param in engine.module.parameters() if param.grad is not None]
    if math.isfinite(torch.nn.utils.get_total_norm(gradients)):
        yield
        return
    engine.zero_grad()  # so the optimizer steps nothing
    # With overflow, the engine holds its scheduler. Clipping would fail without gradients.
    with overriding(optimizer, overflow=True), overriding(engine, clip_fp32_gradients=lambda: None):
        yield


def local_weights(engine: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """This rank's part of each trained parameter, without the padding of a partition."""
    for name, param in engine.module.named_parameters():
        if param.requires_grad:
            yield name, partitions.unpadded_values(param)

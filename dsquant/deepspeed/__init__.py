"""Importing this teaches `deepspeed.initialize` the dsquant optimizers and weights."""

from dsquant.deepspeed import hooks
from dsquant.deepspeed.internals import (
    frozen,
    master_weights,
    partitions,
    quantized_init,
    swappers,
    weight_hooks,
)
from dsquant.deepspeed.internals.master_weights import fp32_state_dict, load_fp32_state_dict
from dsquant.deepspeed.loading import Partitioner, inference_engine

__all__ = ["Partitioner", "fp32_state_dict", "inference_engine", "load_fp32_state_dict"]

hooks.install()
for _module in (swappers, partitions, quantized_init, weight_hooks, frozen, master_weights):
    _module.install()

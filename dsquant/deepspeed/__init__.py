"""Importing this teaches `deepspeed.initialize` the dsquant optimizers and weights."""

from dsquant.utils.requirements import require

require("deepspeed", "dsquant.deepspeed")

# ruff: noqa: E402
from dsquant.deepspeed.nvme import parameter_swapper
from dsquant.deepspeed.optimizer import hooks, master_weights
from dsquant.deepspeed.optimizer.master_weights import fp32_state_dict, load_fp32_state_dict
from dsquant.deepspeed.weights import frozen, partitions, quantized_init, weight_hooks
from dsquant.deepspeed.weights.loading import Partitioner, inference_engine

__all__ = ["Partitioner", "fp32_state_dict", "inference_engine", "load_fp32_state_dict"]

hooks.install()
for _module in (
    parameter_swapper,
    partitions,
    quantized_init,
    weight_hooks,
    frozen,
    master_weights,
):
    _module.install()

"""The keys of DeepSpeed's config, its schemas, and its error."""

from typing import Any

import torch
from deepspeed.runtime import lr_schedules
from deepspeed.runtime.config import DeepSpeedConfigError
from deepspeed.runtime.precision_config import DeepSpeedBF16Config, DeepSpeedFP16Config
from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

Refusal: type[Exception] = DeepSpeedConfigError

SCHEMAS = {
    "zero_optimization": DeepSpeedZeroConfig,
    "bf16": DeepSpeedBF16Config,
    "bfloat16": DeepSpeedBF16Config,
    "fp16": DeepSpeedFP16Config,
}
# Top-level keys without which a job trains otherwise, or takes other memory.
DECISIVE_KEYS = (
    *SCHEMAS,
    *("optimizer", "scheduler", "gradient_clipping", "gradient_accumulation_steps"),
    *("train_batch_size", "train_micro_batch_size_per_gpu"),
    *("data_types", "torch_autocast", "weight_quantization"),
)
OTHER_KEYS = (
    *("activation_checkpointing", "aio", "autotuning", "checkpoint", "comet", "comms_logger"),
    *("communication_data_type", "compile", "csv_monitor", "data_efficiency", "data_parallel_size"),
    *("dataloader_drop_last", "datastates_ckpt", "deterministic_mode", "disable_allgather"),
    *("disable_python_gc", "dump_state", "expert_parallel", "flops_profiler", "hybrid_engine"),
    *("gradient_allreduce_op", "gradient_predivide_factor", "log_level", "memory_breakdown"),
    *("managed_gradient_accumulation", "pipeline", "prescale_gradients", "quantization"),
    *("seq_parallel_communication_data_type", "sequence_parallel_size", "steps_per_print"),
    *("tensor_parallel", "tensorboard", "timers", "use_data_before_expert_parallelism"),
    *("vocabulary_size", "wall_clock_breakdown", "wandb", "zero_allow_untested_optimizer"),
    "zero_force_ds_cpu_optimizer",
)


def schedulers() -> dict[str, Any]:
    """The classes that "scheduler" can name."""
    theirs = {name: getattr(lr_schedules, name) for name in lr_schedules.VALID_LR_SCHEDULES}
    pytorch = torch.optim.lr_scheduler
    return {name: getattr(pytorch, name) for name in pytorch.__all__} | theirs

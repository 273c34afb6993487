"""DeepSpeed's modes under which a dsquant optimizer would be bypassed or give wrong results."""

from collections.abc import Iterator
from typing import Any

from dsquant.deepspeed import compat, internals, patching
from dsquant.errors import UnsupportedError

_BYPASS = "updates the weights with DeepSpeed's own Adam and would bypass the dsquant optimizer"


def refuse_unsupported(engine: Any) -> None:
    """This reads only the config and the model's type, so every rank refuses alike."""
    if reasons := list(_reasons(engine)):
        raise UnsupportedError("dsquant cannot train with this set-up: " + " ".join(reasons))


def _reasons(engine: Any) -> Iterator[str]:
    config = engine._config
    zero = config.zero_config
    yield from compat.refusals(engine)
    if internals.pipeline_stages(engine.mpu) > 1 and not internals.is_pipeline(engine):
        yield (
            "With pipeline stages of the mpu's own, dsquant cannot tell which weights are tied "
            "across them, and their copies would drift apart. Use a PipelineModule."
        )
    if internals.is_pipeline(engine) and engine.bfloat16_enabled() and not zero.stage:
        yield (
            "With a PipelineModule in bf16 and without ZeRO, DeepSpeed cannot load the optimizer's "
            "state that it saves. Use ZeRO stage 1."
        )
    for block in ("zenflow", "reflow"):
        if getattr(zero, block, None) is not None:
            yield f"zero_optimization.{block} {_BYPASS}. Remove it."
    if engine.super_offload():
        yield f"offload_optimizer.super_offload {_BYPASS}. Remove it."
    if engine.zero_use_cpu_optimizer():
        if engine.zero_partial_offload() < 1:
            yield f"offload_optimizer.ratio below 1 {_BYPASS}. Set it to 1."
        if not engine.zero_cpu_offload():
            yield from _nvme_reasons(engine, zero.offload_optimizer)
    if engine.fp16_master_weights_and_gradients():
        yield "fp16_master_weights_and_grads needs DeepSpeedCPUAdam. Remove it."
    if config.compile_config.offload_opt_states:
        yield "compile.offload_opt_states moves the state as float32. Use offload_optimizer."
    if engine.zero_elastic_checkpoint():
        yield (
            "zero_optimization.elastic_checkpoint stores the state as flat floats. Remove it; "
            "`dsquant convert --world-size N` fits a checkpoint to another number of ranks."
        )
    if engine.load_universal_checkpoint():
        yield (
            "checkpoint.load_universal restores only two moments, as float32. Remove it, and "
            "import the universal checkpoint with `dsquant convert --world-size N --bits 8`."
        )


def _nvme_reasons(engine: Any, offload: Any) -> Iterator[str]:
    patching.install("the optimizer's state with NVMe")
    from dsquant.deepspeed.nvme import aio
    from dsquant.deepspeed.nvme.optimizer_swappers import buffers_needed

    if not engine.zero_optimization_partition_weights():
        yield (
            'offload_optimizer.device "nvme" needs ZeRO stage 3; other stages would keep the '
            'state in memory. Use stage 3, or "cpu".'
        )
    if offload.nvme_path is None:
        yield 'offload_optimizer.device "nvme" needs offload_optimizer.nvme_path.'
    if "buffer_count" in offload.model_fields_set and offload.buffer_count < buffers_needed(
        offload
    ):
        yield (
            f"offload_optimizer.buffer_count is {offload.buffer_count}, and "
            f"{buffers_needed(offload)} buffers are needed. Remove it, and dsquant will choose."
        )
    if not aio.is_available():
        yield f"On this machine, {aio.NEEDS_LIBAIO}."

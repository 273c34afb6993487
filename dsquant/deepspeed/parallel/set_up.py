"""What the set-up of an optimizer does if the ranks hold different parameters."""

from typing import Any

from dsquant.deepspeed import internals, patching


def prepare(engine: Any, model_parameters: list[Any]) -> None:
    if not internals.is_parallel(engine):
        return
    patching.install("tensor, pipeline and expert parallelism")
    if engine.has_moe_layers and engine.client_optimizer is None:
        # DeepSpeed splits the experts off by the groups' names, and Trainer's groups have none.
        for number, group in enumerate(model_parameters):
            if isinstance(group, dict):
                group.setdefault("name", f"group-{number}")


def finish(engine: Any) -> None:
    if engine.mp_world_size > 1:
        from dsquant.deepspeed.parallel import replicas

        replicas.align_noise(engine, engine.basic_optimizer)

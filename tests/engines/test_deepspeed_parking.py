"""offload_states() and reload_states(), against an engine that is never parked."""

import gc
import itertools

import pytest
import torch

import dsquant
from dsquant import DSQuantError
from tests.engines import zero_weight_jobs
from tests.engines.deepspeed_jobs import make_config, start, state, train, weights
from tests.support import assert_identical, from_deepspeed

pytestmark = pytest.mark.deepspeed_versions

KINDS = ("optim_states", "hp_params", "lp_params", "lp_grads", "contiguous_grad_buffer")
EVERY_INCLUDE = [None, *(c for n in range(1, 5) for c in itertools.combinations(KINDS, n))]
# Pinned and then not, since stage 3 keeps its pinned buffers.
WAYS = [(True, True), (False, False), (True, False), (False, True)]


def park(engine, include=None, pin_memory=True, non_blocking=True):
    from deepspeed.runtime.zero.offload_config import OffloadStateTypeEnum

    kinds = include and list(map(OffloadStateTypeEnum, include))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gc, "collect", lambda: 0)  # which would take most of these tests' time
        engine.offload_states(kinds, pin_memory=pin_memory, non_blocking=non_blocking)


def stored_tensors(engine):
    for entries in engine.basic_optimizer.state.values():
        for value in map(entries.get, entries.keys() - {"step", "noise_key"}):
            is_quantized = isinstance(value, dsquant.QuantizedState)
            yield from (value.codes, value.scales) if is_quantized else [value]


def assert_same_training(engine, control, steps):
    assert train(engine, steps) == train(control, steps)
    assert_identical((weights(engine), state(engine)), (weights(control), state(control)))


def parked_between_steps(config, includes):
    from deepspeed.utils import safe_get_full_optimizer_state, safe_set_full_optimizer_state

    engine, control = start(config), start(config)
    home = "cpu" if engine.basic_optimizer.options.paged else engine.optimizer.device
    for step, (include, (pinned, non_blocking)) in enumerate(zip(includes, itertools.cycle(WAYS))):
        on_gpu = sum(tensor.nbytes for tensor in stored_tensors(engine) if not tensor.is_cpu)
        allocated = torch.accelerator.memory_allocated()
        for _ in range(2):
            park(engine, include, pinned, non_blocking)
        if include is None or "optim_states" in include:
            assert all(tensor.is_cpu for tensor in stored_tensors(engine))
            assert not on_gpu or {t.is_pinned() for t in stored_tensors(engine)} == {pinned}
            assert allocated - torch.accelerator.memory_allocated() >= on_gpu  # no view is left
        for _ in range(2):
            engine.reload_states(non_blocking)
        assert all(tensor.device == torch.device(home) for tensor in stored_tensors(engine))
        assert dsquant.memory_report(engine).state == dsquant.memory_report(control).state
        if step:  # ZeRO's views must show the state that the next step reads
            name = engine.basic_optimizer.moments[0].name
            for each in (engine, control):
                param = each.module[2].weight
                halved = safe_get_full_optimizer_state(param, name) / 2
                if each.zero_optimization_stage() < 3:
                    safe_set_full_optimizer_state(param, halved, name)
        assert_same_training(engine, control, [step])


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_all_states_and_each_alone(gpu_ranks, stage):
    includes = EVERY_INCLUDE[: 1 + len(KINDS)] if stage > 1 else [None] * 3
    gpu_ranks().run(parked_between_steps, make_config(stage, "bf16"), includes)


@pytest.mark.exhaustive
@pytest.mark.parametrize("stage", [2, 3])
def test_every_choice_of_states(gpu_ranks, stage):
    gpu_ranks().run(parked_between_steps, make_config(stage, "bf16"), EVERY_INCLUDE)


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("stage", "dtype", "offload", "name", "settings"),
    [
        (2, "bf16 master", False, "AdamW", {"master_bits": 24}),
        (3, "bf16 master", False, "Lion", {"master_bits": 32}),
        (3, "fp32", False, "AdEMAMix", {"bits": 4}),
        (1, "fp32", False, "SGD", {"bits": 4, "momentum": 0.9}),
        pytest.param(3, "bf16", True, "AdamW", {}, marks=from_deepspeed("0.19.6")),
        (2, "bf16", False, "AdamW", {"paged": True}),
    ],
)
def test_every_kind_of_state(gpu_ranks, stage, dtype, offload, name, settings):
    config = make_config(stage, dtype, offload, name, **settings)
    gpu_ranks().run(parked_between_steps, config, [None] * 3)


def used_while_parked(stage, folder):
    config = make_config(stage, "bf16")
    engine, control = start(config), start(config)
    assert_same_training(engine, control, [0])

    park(engine, ["optim_states"])
    assert_same_training(engine, control, [1])
    park(engine, ["optim_states", "hp_params"])
    assert all(tensor.is_cpu for tensor in stored_tensors(engine))
    engine.reload_states()

    def refused_and_repeated():
        if engine.is_gradient_accumulation_boundary():
            park(engine, ["hp_params", "lp_params"])
            with pytest.raises(DSQuantError, match=r"cannot step .* hp_params .* reload_states"):
                type(engine).step(engine)
            engine.reload_states()
        type(engine).step(engine)

    engine.step = refused_and_repeated
    assert_same_training(engine, control, [2])
    del engine.step
    park(engine)
    engine.save_checkpoint(folder)
    engine.reload_states()

    resumed = start(config)
    park(resumed)
    if stage == 3:
        with pytest.raises(DSQuantError, match=r"cannot load .* lp_params .* reload_states"):
            resumed.load_checkpoint(folder)
        resumed.reload_states()
        park(resumed, ["optim_states", "hp_params"])
    resumed.load_checkpoint(folder)
    resumed.reload_states()
    assert train(engine, [3, 4]) == train(resumed, [3, 4])
    train(control, [3, 4])
    assert_same_training(resumed, control, [5])


@pytest.mark.parametrize("stage", [2, 3])
def test_a_step_save_or_load_while_parked_works_or_is_refused(gpu_ranks, tmp_path, stage):
    gpu_ranks().run(used_while_parked, stage, str(tmp_path))


def lora_parked_and_not(stage, folder):
    def step(engine):
        loss = engine(zero_weight_jobs.TOKENS.to(engine.device)).float().square().mean()
        engine.backward(loss)
        engine.step()
        return loss.item()

    config = zero_weight_jobs.make_config(stage, trains=True)
    engine, control = (zero_weight_jobs.lora_engine(config) for _ in range(2))
    for pinned, non_blocking in WAYS[:3]:
        park(engine, None, pinned, non_blocking)
        assert all(getattr(param, "ds_tensor", param).is_cpu for param in engine.parameters())
        engine.reload_states(non_blocking)
        assert step(engine) == step(control)
    park(engine)
    engine.save_checkpoint(folder)
    resumed = zero_weight_jobs.lora_engine(config, seed=1)
    resumed.load_checkpoint(folder)
    assert step(resumed) == step(control)


@pytest.mark.parametrize("stage", [2, 3])
def test_packed_frozen_weights_are_parked_with_the_adapters(gpu_ranks, tmp_path, stage):
    gpu_ranks().run(lora_parked_and_not, stage, str(tmp_path))

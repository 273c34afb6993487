"""offload_states() and reload_states(), against an engine that is never parked."""

import gc
import itertools

import pytest
import torch

import dsquant
from dsquant import DSQuantError
from tests.engines import zero_weight_jobs
from tests.engines.deepspeed_jobs import make_config, start, state, train, weights
from tests.support import assert_identical

pytestmark = pytest.mark.slow

KINDS = ("optim_states", "hp_params", "lp_params", "lp_grads", "contiguous_grad_buffer")
EVERY_INCLUDE = [None, *(c for n in range(1, 5) for c in itertools.combinations(KINDS, n))]
# Pinned and then not, since stage 3 keeps its pinned buffers.
WAYS = [(True, True), (False, False), (True, False), (False, True)]


def park(engine, include=None, pin_memory=True, non_blocking=True):
    from deepspeed.runtime.zero.offload_config import OffloadStateTypeEnum

    kinds = include and list(map(OffloadStateTypeEnum, include))
    gc.freeze()  # DeepSpeed's collections would take most of these tests' time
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
    home = engine.optimizer.device
    for step, (include, (pinned, non_blocking)) in enumerate(zip(includes, itertools.cycle(WAYS))):
        for _ in range(2):
            park(engine, include, pinned, non_blocking)
        if include is None or "optim_states" in include:
            assert all(tensor.is_cpu for tensor in stored_tensors(engine))
        for _ in range(2):
            engine.reload_states(non_blocking)
        assert all(tensor.device == torch.device(home) for tensor in stored_tensors(engine))
        assert dsquant.memory_report(engine).state == dsquant.memory_report(control).state
        if step:  # ZeRO's views must show the state that the next step reads
            name = engine.basic_optimizer._moments[0].name
            for each in (engine, control):
                param = each.module[2].weight
                halved = safe_get_full_optimizer_state(param, name) / 2
                if each.zero_optimization_stage() < 3:
                    safe_set_full_optimizer_state(param, halved, name)
        assert_same_training(engine, control, [step])


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_every_choice_of_states(ranks, stage):
    includes = EVERY_INCLUDE if stage > 1 else [None] * 3
    ranks(2).run(parked_between_steps, make_config(stage, "bf16"), includes)


@pytest.mark.parametrize(
    ("stage", "dtype", "offload", "name", "settings"),
    [
        (2, "bf16 master", False, "AdamW", {"master_bits": 24}),
        (3, "bf16 master", False, "Lion", {"master_bits": 32}),
        (3, "fp32", False, "AdEMAMix", {"bits": 4}),
        (1, "fp32", False, "SGD", {"bits": 4, "momentum": 0.9}),
        (3, "bf16", True, "AdamW", {}),
    ],
)
def test_every_kind_of_state(ranks, stage, dtype, offload, name, settings):
    config = make_config(stage, dtype, offload, name, **settings)
    ranks(2).run(parked_between_steps, config, [None] * 3)


def used_while_parked(stage, folder):
    config = make_config(stage, "bf16")
    engine, control = start(config), start(config)
    assert_same_training(engine, control, [0])

    park(engine, ["optim_states"])
    assert_same_training(engine, control, [1])
    park(engine, ["optim_states", "hp_params"])
    assert all(tensor.is_cpu for tensor in stored_tensors(engine))
    with pytest.raises(DSQuantError, match=r"cannot step .* hp_params .* reload_states"):
        engine.optimizer.step()
    if stage < 3:
        park(engine)
    engine.save_checkpoint(folder)

    resumed = start(config)
    park(resumed)
    if stage == 3:
        for action in (resumed.load_checkpoint,):
            with pytest.raises(DSQuantError, match=r"checkpoint .* lp_params .* reload_states"):
                action(folder)
        resumed.reload_states()
        park(resumed, ["optim_states", "hp_params"])
    resumed.load_checkpoint(folder)
    resumed.reload_states()
    assert_same_training(resumed, control, [2, 3])


@pytest.mark.parametrize("stage", [2, 3])
def test_a_step_save_or_load_while_parked_works_or_is_refused(ranks, tmp_path, stage):
    ranks(2).run(used_while_parked, stage, str(tmp_path))


def lora_parked_and_not(stage):
    config = zero_weight_jobs.make_config(stage, trains=True)
    runs = []
    for parks in (True, False):
        engine, losses = zero_weight_jobs.lora_engine(config), []
        for pinned, non_blocking in WAYS[:3]:
            if parks:
                park(engine, None, pinned, non_blocking)
                assert all(getattr(p, "ds_tensor", p).is_cpu for p in engine.parameters())
                engine.reload_states(non_blocking)
            loss = engine(zero_weight_jobs.TOKENS.to(engine.device)).float().square().mean()
            engine.backward(loss)
            engine.step()
            losses.append(loss.item())
        runs.append(losses)
    assert runs[0] == runs[1]
    assert len(set(losses)) == 3


@pytest.mark.parametrize("stage", [2, 3])
def test_packed_frozen_weights_are_parked_with_the_adapters(ranks, stage):
    ranks(2).run(lora_parked_and_not, stage)

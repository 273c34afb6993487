"""16- and 24-bit master weights under offload, against the same job without offload."""

import pytest
import torch

import dsquant.deepspeed
from tests.engines import swap_jobs
from tests.engines.deepspeed_jobs import make_config, start, state, train, weights
from tests.nvme import needs_nvme
from tests.recipes.measuring import storages
from tests.support import assert_identical, from_deepspeed

pytestmark = [pytest.mark.slow, pytest.mark.deepspeed_versions]


def offloaded_and_resumed(folder, stage, bits, master_bits, pinned=False):
    def config(offload):
        made = make_config(stage, "bf16 master", offload, bits=bits, master_bits=master_bits)
        made["gradient_clipping"] = 0  # with offload, the norm is summed in another order
        made["zero_optimization"].get("offload_optimizer", {}).update(pin_memory=pinned)
        return made

    plain, engine, resumed = (start(config(offload)) for offload in (False, True, True))
    expected = train(plain, range(5))
    assert train(engine, range(3)) == pytest.approx(expected[:6], rel=0.02 if pinned else 0)
    engine.save_checkpoint(folder)
    resumed.load_checkpoint(folder)
    assert train(resumed, range(3, 5)) == train(engine, range(3, 5))
    assert_identical((weights(resumed), state(resumed)), (weights(engine), state(engine)))
    if not pinned:  # a GPU's kernel may differ from the host's in the last bit
        assert_identical(*map(dsquant.deepspeed.fp32_state_dict, (engine, plain)))
    assert {master.dtype for master in engine.basic_optimizer.state} == {torch.bfloat16}


@pytest.mark.parametrize(("stage", "bits", "master_bits"), [(1, 4, 16), (2, 8, 24), (3, 8, 24)])
def test_offload_changes_no_bit_and_resumes(ranks, tmp_path, stage, bits, master_bits):
    ranks(2).run(offloaded_and_resumed, tmp_path, stage, bits, master_bits)


@pytest.mark.parametrize("stage", [2, 3])
def test_on_gpus(gpu_ranks, tmp_path, stage):
    gpu_ranks().run(offloaded_and_resumed, tmp_path, stage, 8, 16, pinned=True)


def host_bytes(bits):
    engine = swap_jobs.start(swap_jobs.make_config(dtype="bf16 master"), (bits,) * 3)
    train(engine, range(1))
    masters, moments = engine.optimizer.fp32_partitioned_groups_flat, engine.basic_optimizer.state
    held = [*masters, *(master.grad for master in masters)]
    held += [engine.optimizer.grad_partitions_flat_buffer]
    held += [value for each in moments.values() for value in each.values()]
    return sum(storages(held).values()) / sum(master.numel() for master in masters)


@pytest.mark.parametrize(("bits", "expected"), [(8, 6.05), (4, 5.1)])
def test_stage_3_holds_the_gradients_once(ranks, bits, expected):
    assert ranks(1).run(host_bytes, bits)[0] == pytest.approx(expected, abs=0.02)


def with_a_gradient_set_for_an_unused_parameter(config):
    from deepspeed import utils

    engine = swap_jobs.start(config)
    unused, step = engine.module.tables[3], engine.step
    engine.module.tables[3].forward = lambda tokens: torch.zeros(*tokens.shape, 101).bfloat16()

    def set_then_step():
        if engine.is_gradient_accumulation_boundary():
            utils.safe_set_local_grad(unused.weight, torch.ones(unused.weight.ds_tensor.numel()))
        step()

    engine.step = set_then_step
    train(engine, range(1))
    return utils.safe_get_local_optimizer_state(unused.weight, "exp_avg").min().item()


@from_deepspeed("0.20.3")  # earlier ones have no gradient to set there
@pytest.mark.parametrize("on_nvme", [False, pytest.param(True, marks=needs_nvme)])
def test_a_gradient_that_only_a_setter_gave_is_applied(ranks, tmp_path, on_nvme):
    config = swap_jobs.make_config(tmp_path if on_nvme else None, dtype="bf16 master")
    assert ranks(1).run(with_a_gradient_set_for_an_unused_parameter, config)[0] > 0


def masters_out_and_in(folder):
    options = {"dtype": "bf16 master", "params": {"master_bits": 24}}
    in_memory = swap_jobs.start(swap_jobs.make_config(**options))
    train(in_memory, range(4))
    floats = dsquant.deepspeed.fp32_state_dict(in_memory)
    assert any(not torch.equal(each, each.bfloat16().float()) for each in floats.values())
    swapped = swap_jobs.start(swap_jobs.make_config(folder, **options), seed=2)
    assert swap_jobs.swap_files(swapped)
    dsquant.deepspeed.load_fp32_state_dict(swapped, floats)
    assert_identical(dsquant.deepspeed.fp32_state_dict(swapped), floats)


@needs_nvme
def test_24_bit_masters_on_nvme_go_out_to_float32_and_back(ranks, tmp_path):
    ranks(1).run(masters_out_and_in, tmp_path)


def on_nvme_as_in_memory(folder):
    configs = (swap_jobs.make_config(place, dtype="bf16 master") for place in (None, folder))
    in_memory, swapped = map(swap_jobs.start, configs)
    assert train(swapped, range(4)) == train(in_memory, range(4))
    assert swap_jobs.swap_files(swapped)
    assert_identical(swap_jobs.everything(swapped), swap_jobs.everything(in_memory))


@needs_nvme
def test_nvme_on_gpus(gpu_ranks, tmp_path):
    gpu_ranks().run(on_nvme_as_in_memory, tmp_path)

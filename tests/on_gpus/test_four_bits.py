"""4-bit state with loud gradients under the engines: two ranges, settling and mixed widths."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import state_dict as sharded

from tests.engines import deepspeed_jobs as zero
from tests.on_gpus import test_pytorch as wrapped
from tests.support import assert_identical, floats

pytestmark = pytest.mark.sampled


def with_loud_columns(linear):
    """Every 64th column's gradient grows 100,000 times, and the output stays as it is."""

    def hook(_, inputs, output):
        loud = inputs[0] * (torch.arange(inputs[0].shape[-1], device=output.device) % 64 == 0)
        extra = 1e5 * torch.nn.functional.linear(loud, linear.weight)
        return output + (extra - extra.detach())

    linear.register_forward_hook(hook, prepend=True)


def has_two_ranges(second_moment):
    block = second_moment.flatten()[:128]
    return bool(block.max() > 2**22 * block[block > 0].min())


def under_zero(folder, stage, offload):
    def start(bits):
        config = zero.make_config(stage, offload=offload, bits=bits)
        del config["scheduler"]
        config["gradient_clipping"] = 0
        engine = zero.start(config)
        with_loud_columns(engine.module[0])
        return engine

    exact, engine, resumed = map(start, (32, 4, 4))
    first = zero.weights(exact)["0.weight"]
    zero.train(exact, range(12))
    zero.train(engine, range(10))
    engine.save_checkpoint(folder)
    resumed.load_checkpoint(folder)
    assert zero.train(resumed, range(10, 12)) == zero.train(engine, range(10, 12))
    assert_identical(*((zero.weights(each), zero.state(each)) for each in (resumed, engine)))

    ours, expected = (zero.weights(each)["0.weight"] - first for each in (engine, exact))
    moments = (each["exp_avg_sq"] for each in engine.basic_optimizer.state.values())
    split = any(has_two_ranges(floats(each).cpu()) for each in moments if each.numel())
    return split, ((ours * expected).sum() / expected.square().sum()).item()


@pytest.mark.parametrize(("stage", "offload"), [(2, False), (3, False), (3, True)])
def test_under_zero_quiet_weights_keep_pace_and_resume(gpu_ranks, tmp_path, stage, offload):
    (split, pace), *_ = gpu_ranks().run(under_zero, tmp_path, stage, offload)
    assert split
    assert 0.6 < pace < 1.3  # in one range they would move a hundredth as far


def under_fsdp(folder, wrapper, beta1):
    first, second = (
        wrapped.start(wrapper, seed, bits=4, betas=(beta1, 0.999), paged=True) for seed in (0, 1)
    )
    for model, _ in (first, second):
        with_loud_columns(model[0])
    wrapped.train(*first, range(2))
    dcp.save(dict(zip("mo", sharded.get_state_dict(*first), strict=True)), checkpoint_id=folder)
    state = dict(zip("mo", sharded.get_state_dict(*second), strict=True))
    dcp.load(state, checkpoint_id=folder)
    sharded.set_state_dict(*second, model_state_dict=state["m"], optim_state_dict=state["o"])
    for job in (first, second):
        wrapped.train(*job, range(2, 4))
    assert_identical(wrapped.shards(*second), wrapped.shards(*first))
    _, moments = wrapped.shards(*first)[0]
    return moments and has_two_ranges(moments["exp_avg_sq"])


@pytest.mark.parametrize("beta1", [0.9, 0.99])
@pytest.mark.parametrize("wrapper", ["fsdp2", "fsdp1"])
def test_under_fsdp_paged_blocks_with_two_ranges_resume(gpu_ranks, tmp_path, wrapper, beta1):
    assert gpu_ranks().run(under_fsdp, tmp_path, wrapper, beta1)[0]

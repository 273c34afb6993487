"""Stage 3 with an offloaded optimizer: the one-pass step against DeepSpeed's three passes."""

import functools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import dsquant
from dsquant.optim.step import copy_back
from tests.engines import swap_jobs
from tests.engines.deepspeed_jobs import make_config, start, state, train, weights
from tests.nvme import needs_nvme
from tests.support import assert_identical


def with_three_passes(engine):
    zero = engine.optimizer
    for name in ("_grad_scale_for_cpu_adam", "_copy_pinned_master_to_device"):
        setattr(zero, name, functools.partial(getattr(type(zero), name).__wrapped__, zero))
    return engine


def count_extra_passes(engine):
    zero, calls = engine.optimizer, {"scale": 0, "cast": 0}

    def counted(kind, method, *args):
        calls[kind] += 1
        return method(*args)

    zero.unscale_and_clip_grads = functools.partial(counted, "scale", zero.unscale_and_clip_grads)
    zero._reassign_or_swap_out_partitioned_parameters = functools.partial(
        counted, "cast", zero._reassign_or_swap_out_partitioned_parameters
    )
    return calls


def outcome(engine, steps):
    losses = train(engine, steps)
    partitions = [param.ds_tensor.detach().cpu() for param in engine.parameters()]
    return losses, partitions, weights(engine), state(engine)


class Uploads(TorchDispatchMode):
    """The dtypes of all but single numbers that go from the host to the GPU."""

    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func in (torch.ops.aten.copy_.default, torch.ops.aten._to_copy.default):
            source = args[func is torch.ops.aten.copy_.default]
            if source.is_cpu and not result.is_cpu and source.numel() > 1:
                self.dtypes.add(source.dtype)
        return result


def uploads_of_the_step(engine):
    uploads, step = Uploads(), engine.optimizer.step

    def watched():
        with uploads:
            step()

    engine.optimizer.step = watched
    return uploads.dtypes


def pinned(config):
    config["zero_optimization"]["offload_optimizer"]["pin_memory"] = True
    return config


def one_pass_and_three(config):
    engine = start(config)
    calls, uploaded = count_extra_passes(engine), uploads_of_the_step(engine)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(copy_back, "PIECE_ELEMENTS", 1024)
        actual = outcome(engine, range(8))
    assert_identical(actual, outcome(with_three_passes(start(config)), range(8)))
    assert uploaded == {next(engine.parameters()).dtype}
    assert (0 < engine.skipped_steps < 7) == ("fp16" in config)
    assert engine.get_global_grad_norm() > config["gradient_clipping"]
    return calls


@pytest.mark.sampled
@pytest.mark.parametrize(
    "config",
    [
        pinned(make_config(3, "bf16", offload=True)),
        make_config(3, "fp16", offload=True, name="AdEMAMix"),
        pinned(make_config(3, "bf16", offload=True, zero={"offload_param": {"device": "cpu"}})),
        pinned(make_config(3, "fp32", offload=True)),
    ],
)
def test_one_pass_gives_the_bits_of_three(gpu_ranks, config):
    for calls in gpu_ranks().run(one_pass_and_three, config):
        assert calls["scale"] == 0
        assert (calls["cast"] == 0) == ("bf16" in config or "fp16" in config)


def swapped_in_one_pass_and_three(folder):
    engine = swap_jobs.start(swap_jobs.make_config(folder))
    calls = count_extra_passes(engine)
    stock = with_three_passes(swap_jobs.start(swap_jobs.make_config()))
    assert train(engine, range(3)) == train(stock, range(3))
    assert_identical(swap_jobs.everything(engine), swap_jobs.everything(stock))
    assert calls == {"scale": 0, "cast": 0}


@needs_nvme
def test_so_it_does_on_nvme(gpu_ranks, tmp_path):
    gpu_ranks().run(swapped_in_one_pass_and_three, str(tmp_path))


def with_other_code_in_the_step():
    def clamp_gradients(optimizer, *_):
        for group in optimizer.param_groups:
            for master in group["params"]:
                master.grad.clamp_(-1e-4, 1e-4)

    def shrink_weights(optimizer, *_):
        for group in optimizer.param_groups:
            for master in group["params"]:
                master.data.mul_(0.9)

    class Shrinking(dsquant.AdamW):
        def step(self):
            super().step()
            shrink_weights(self)

    for cls, register, hook in (
        (dsquant.AdamW, "register_step_pre_hook", clamp_gradients),
        (dsquant.AdamW, "register_step_post_hook", shrink_weights),
        (Shrinking, None, None),
    ):
        config = pinned(make_config(3, "bf16", offload=True, name=None))
        engines = start(config, cls), with_three_passes(start(config, cls))
        uploaded = uploads_of_the_step(engines[0])
        for engine in engines if hook else ():
            getattr(engine.basic_optimizer, register)(hook)
        assert_identical(*(outcome(engine, range(3)) for engine in engines))
        assert uploaded == {torch.bfloat16}


def test_hooks_and_subclasses_see_scaled_gradients_and_reach_the_weights(gpu_ranks):
    gpu_ranks().run(with_other_code_in_the_step)


def with_a_torch_scheduler():
    def scheduler(optimizer):
        return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    config = make_config(3, "bf16", offload=True, name=None)
    del config["scheduler"]
    engine, stock = (start(config, dsquant.AdamW, lr_scheduler=scheduler) for _ in range(2))
    calls = count_extra_passes(engine)
    assert_identical(outcome(engine, range(3)), outcome(with_three_passes(stock), range(3)))
    assert calls == {"scale": 0, "cast": 0}
    assert engine.get_lr()[0] == 1e-3 / 8


def test_a_scheduler_that_wraps_the_step_keeps_the_one_pass(gpu_ranks):
    gpu_ranks().run(with_a_torch_scheduler)

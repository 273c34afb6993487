"""Users' own DeepSpeed scripts, which leave it to DeepSpeed to choose each rank's GPU."""

import pytest
import torch
from torch import nn

from tests.engines import zero_weight_jobs as jobs
from tests.hf.support import TOKENS, tiny
from tests.simulated_gpu.ranks import own_device
from tests.support import assert_identical

pytestmark = pytest.mark.deepspeed_versions


@torch.no_grad()
def logits(model, tokens=jobs.TOKENS):
    outputs = model(tokens.to(own_device()))
    return getattr(outputs, "logits", outputs).cpu()


def assert_runs_like(engine, model, tokens=jobs.TOKENS):
    """DeepSpeed traces the second pass, and prefetches from the third."""
    expected = logits(model.to(own_device()), tokens)
    assert expected.isfinite().all()
    assert_identical([logits(engine, tokens) for _ in range(3)], [expected] * 3)


def quantizes_in_initialize(stage, offload):
    import deepspeed

    import dsquant.deepspeed  # noqa: F401

    config = jobs.make_config(stage, offload=offload, dsquant=jobs.BLOCK)
    if offload:
        with jobs.zero_init(config):
            model = jobs.Network()
        with deepspeed.zero.GatheredParameters(list(model.parameters()), modifier_rank=0):
            model.load_state_dict(jobs.Network().state_dict())
    else:  # a group of the script's own, which is bound to no device
        torch.distributed.init_process_group()
        model = jobs.Network()
    assert_runs_like(jobs.start(model, config), jobs.quantized())


@pytest.mark.parametrize(("stage", "offload"), [(0, None), (3, None), (3, "cpu")])
def test_a_weights_block(gpu_ranks, stage, offload):
    gpu_ranks().run_script(quantizes_in_initialize, stage, offload)


def quantizes_before_initialize():
    import dsquant.deepspeed  # noqa: F401

    jobs.set_up()
    from deepspeed.inference.quantization import quantization

    config = {"weight_quantization": {"post_init_quant": {"blocks": jobs.INT4}}}
    model = quantization._init_group_wise_weight_quantization(jobs.Network().bfloat16(), config)
    assert_runs_like(jobs.start(model, jobs.make_config()), jobs.quantized(include="blocks"))


def test_a_scripts_own_call_of_post_init_quant(gpu_ranks):
    gpu_ranks().run_script(quantizes_before_initialize)


def lora_losses(offload):
    import dsquant.deepspeed  # noqa: F401

    config = jobs.make_config(offload=offload, trains=True)
    with jobs.zero_init(config):
        model = jobs.Network()
    engine = jobs.start(jobs.with_lora(model), config | {"dsquant": jobs.BLOCK})
    tokens, losses = jobs.TOKENS.to(own_device()), []
    for _ in range(4):
        outputs = engine(tokens).float().flatten(0, 1)
        losses.append(nn.functional.cross_entropy(outputs, tokens.flatten().roll(1)))
        engine.backward(losses[-1])
        engine.step()
    return [loss.item() for loss in losses], bool(offload and jobs.swap_files(engine))


@jobs.needs_nvme
@pytest.mark.parametrize("count", [(), (1,)], ids=["all", "one"])  # one rank gathers nothing
def test_lora_over_weights_on_nvme_trains_as_in_memory(gpu_ranks, tmp_path, count):
    (expected, _), *_ = gpu_ranks(*count).run_script(lora_losses, None)
    assert expected[-1] < expected[0]
    assert gpu_ranks(*count).run_script(lora_losses, tmp_path)[0] == (expected, True)


def loads_into_partitions(folder, offload, calibrated):
    import dsquant.deepspeed

    config = jobs.make_config(offload=offload)
    place = dsquant.deepspeed.Partitioner(config)
    options = {"dtype": place.dtype}
    if calibrated:
        options.update(calibration=[TOKENS.to(own_device())], device=own_device())
    model = dsquant.load_model(folder, place=place, **options)
    engine = dsquant.deepspeed.inference_engine(model, config)
    assert_runs_like(
        engine, jobs.as_the_engine_casts(dsquant.load_model(folder, **options)), TOKENS
    )


@pytest.mark.parametrize(("offload", "calibrated"), [(None, False), ("cpu", True)])
def test_load_model_under_zero_3(gpu_ranks, tmp_path, offload, calibrated):
    tiny("tied").save_pretrained(tmp_path)
    gpu_ranks().run_script(loads_into_partitions, tmp_path, offload, calibrated)

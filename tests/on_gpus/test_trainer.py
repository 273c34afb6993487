"""The examples under Trainer and accelerate, which choose the engine as they do on GPUs."""

import json

import pytest
import torch

import dsquant
from tests.hf import engine_jobs as jobs
from tests.hf.support import TOKENS, tiny
from tests.simulated_gpu.ranks import ddp_resume_tolerance, own_device
from tests.support import ROOT, assert_identical


def through_trainer(folder, wrapper, *flags, bits=None):
    def run(name, *more):
        steps = ("--output_dir", folder / name, "--max_steps", 4, "--save_steps", 2)
        with jobs.started(bits):
            quiet = ("--logging_steps", 1, "--disable_tqdm=yes")
            return jobs.example("with_trainer.py", *steps, *quiet, *flags, *more)

    whole = run("whole")
    assert whole.args.device == own_device()
    assert wrapper in type(whole.model_wrapped).__name__
    assert dsquant.memory_report(jobs.innermost(whole.optimizer)).codes > 0
    resumed = run("resumed", "--resume_from_checkpoint", folder / "whole/checkpoint-2")
    assert jobs.losses(resumed) == jobs.losses(whole)
    assert_identical(jobs.local_weights(resumed.model), jobs.local_weights(whole.model))


def test_trainer_under_deepspeed(gpu_ranks, tmp_path):
    flags = ("--deepspeed", ROOT / "examples/zero2_offload.json", "--bf16")
    gpu_ranks().run_script(through_trainer, tmp_path, "DeepSpeedEngine", *flags)


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("version", "kind", "precision"),
    [(1, "FULL", "--bf16"), (2, "FULL", "--bf16"), (2, "SHARDED", "--fp16")],
)
def test_trainer_under_fsdp(gpu_ranks, tmp_path, version, kind, precision):
    settings = {"version": version, "state_dict_type": f"{kind}_STATE_DICT"}
    (path := tmp_path / "fsdp.json").write_text(json.dumps(settings))
    wrapper = "FullySharded" if version == 1 else "FSDP"
    flags = ("--fsdp", "--fsdp_config", path, precision)
    gpu_ranks().run_script(through_trainer, tmp_path, wrapper, *flags, bits=8)


def through_accelerate(folder, environment):
    def run(name, steps, *more):
        with jobs.started(8, **environment):
            flags = ("--output", folder / name, "--steps", steps, *more)
            return jobs.example("with_accelerate.py", *flags)

    _, optimizer, whole = run("whole", 4)
    assert dsquant.memory_report(jobs.innermost(optimizer)).codes > 0
    parts = run("parts", 2)[2] + run("parts", 2, "--resume")[2]
    under_ddp = not any(key.startswith("ACCELERATE_USE_") for key in environment)
    assert parts == pytest.approx(whole, abs=ddp_resume_tolerance() if under_ddp else 0)


@pytest.mark.sampled
@pytest.mark.parametrize(
    "environment",
    [
        {"ACCELERATE_MIXED_PRECISION": "fp16"},
        {"ACCELERATE_USE_FSDP": "true", **jobs.FSDP2},
        {"ACCELERATE_USE_DEEPSPEED": "true", "ACCELERATE_DEEPSPEED_ZERO_STAGE": "3"},
    ],
    ids=["ddp", "fsdp2", "zero3"],
)
def test_an_accelerate_loop_resumes_exactly(gpu_ranks, tmp_path, environment):
    gpu_ranks().run_script(through_accelerate, tmp_path, environment)


EFFICIENT = "FSDP_CPU_RAM_EFFICIENT_LOADING"  # only rank 0 reads the weights


def adapter_losses(environment):
    import accelerate
    import peft

    with jobs.started(**environment):
        accelerator = accelerate.Accelerator()
        model = tiny("tied")
        if environment.get(EFFICIENT) == "true" and not accelerator.is_main_process:
            for param in model.parameters():
                param.data.zero_()
        # Searched ranges would not survive a second rounding.
        dsquant.quantize_weights(model, observer=dsquant.observers.MSEObserver)
        model = peft.get_peft_model(model, peft.LoraConfig(r=4))
        trainable = [param for param in model.parameters() if param.requires_grad]
        model, optimizer = accelerator.prepare(model, dsquant.AdamW(trainable, lr=0.01))
        assert sum(param.requires_grad for param in model.parameters()) == len(trainable)
        assert jobs.is_sharded(model, 2) == bool(environment)
        tokens, losses = TOKENS.to(own_device()), []
        for _ in range(3):
            losses.append(model(tokens, labels=tokens).loss)
            accelerator.backward(losses[-1])
            optimizer.step()
            optimizer.zero_grad()
    return [loss.item() for loss in losses]


@pytest.mark.parametrize(
    ("efficient", "offload"), [("false", "false"), ("true", "false"), ("true", "true")]
)
def test_lora_over_packed_weights_under_accelerate(gpu_ranks, efficient, offload):
    expected = gpu_ranks().run_script(adapter_losses, {})
    assert expected[0][-1] < expected[0][0]
    environment = {
        "ACCELERATE_USE_FSDP": "true",
        EFFICIENT: efficient,
        "FSDP_OFFLOAD_PARAMS": offload,
    }
    actual = gpu_ranks().run_script(adapter_losses, environment | jobs.FSDP2)
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=0)


@torch.no_grad()
def moves_packed_weights():
    import accelerate

    device, tokens = own_device(), TOKENS.to(own_device())
    expected = dsquant.quantize_weights(tiny("llama")).to(device)(tokens).logits
    for move in (
        lambda model: model.to(device, non_blocking=True).cpu().to(device),
        lambda model: accelerate.dispatch_model(model, {"": device}),
        lambda model: accelerate.cpu_offload(model, device),
        lambda model: accelerate.cpu_offload_with_hook(model, device)[0],
    ):
        model = move(dsquant.quantize_weights(tiny("llama")))
        assert_identical([model(tokens).logits for _ in range(2)], [expected] * 2)
        packed = [w for w in model.parameters() if isinstance(w, dsquant.QuantizedWeight)]
        assert [weight.requires_grad for weight in packed] == [False] * 7


def test_what_moves_a_model_keeps_its_weights_packed_and_frozen(gpu_ranks):
    gpu_ranks().run(moves_packed_weights)

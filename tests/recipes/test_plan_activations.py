"""`dsquant plan --sequence-length` against the peak of real training steps."""

import json
import shutil

import pytest
import transformers

from dsquant import cli
from dsquant.cli.data import python_documentation
from dsquant.cli.plan import fsdp, zero
from tests.hf.support import tiny
from tests.recipes.measuring import WholeStepMeter, measure_training
from tests.support import exhaustive

MACHINE = ("--gpus", 2, "--gpu-memory", "80GB", "--host-memory", "800GB")


def planned(capsys, *arguments):
    assert cli.main(list(map(str, ["plan", *MACHINE, *arguments, "--json"]))) == 0
    return json.loads(capsys.readouterr().out)["setups"]


@pytest.fixture(scope="module")
def folders(tmp_path_factory, model_folder):
    found = {}
    for family, changes in (("llama", {}), ("mixtral", {"num_local_experts": 4})):
        found[family] = tmp_path_factory.mktemp(family)
        shutil.copytree(model_folder, found[family], dirs_exist_ok=True)
        model = tiny(family, vocab_size=1700, num_hidden_layers=4, **changes)
        model.save_pretrained(found[family])
    return found


SETUPS = ("zero2-8bit", "zero3-8bit", "fsdp2-8bit", "zero3-lora-int4", "fsdp2-lora-int4")
CASES = [
    (family, setup, length, checkpointing)
    for family, setups in (("llama", (*SETUPS, "zero1-4bit")), ("mixtral", SETUPS[1:4:2]))
    for setup in setups
    for length in (32, 96)
    for checkpointing in (False, True)
]
ALWAYS = {("llama", "zero3-8bit", 32, False), ("llama", "fsdp2-lora-int4", 32, True)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "setup", "length", "checkpointing"),
    [case if case in ALWAYS else exhaustive(*case) for case in CASES],
)
def test_the_peak_of_a_step_is_within_a_tenth_of_the_plan(
    ranks, folders, tmp_path, capsys, monkeypatch, family, setup, length, checkpointing
):
    monkeypatch.setattr(zero, "BUCKET_SIZE", 150_000)  # in proportion to these models
    for engine in (fsdp, zero):
        monkeypatch.setattr(engine, "ACCUMULATION_STEPS", 2)
    flag, file = ("--config", "c.yaml") if "fsdp" in setup else ("--deepspeed_config", "c.json")
    job = ("--model", folders[family], "--sequence-length", length)
    job += ("--gradient-checkpointing",) * checkpointing
    options = ("--only", setup, "--output", tmp_path / file, "--micro-batch-size", 2)
    plan = planned(capsys, *job, *options)[setup]

    (tmp_path / "text").write_text(python_documentation()[0][:1000], encoding="utf-8")
    job += (flag, tmp_path / file, "--output", tmp_path / "run", "--data", tmp_path / "text")
    measured = max(ranks(2).run(measure_training, tmp_path, *job, kind=WholeStepMeter))
    print(f"planned / measured: {plan['gpu_peak'] / measured:.3f}")
    assert plan["gpu_peak"] == pytest.approx(measured, rel=0.1)


_TEXT = {"model_type": "llama", "num_hidden_layers": 1}


@pytest.mark.parametrize(
    ("config", "adapters"),
    [
        # q, k, v and o of three attentions, and two feed-forward blocks.
        (
            transformers.T5Config(num_layers=1, decoder_start_token_id=0),
            12 * (512 + 512) + 4 * (512 + 2048),
        ),
        # The decoder's layer, the vision tower's, and the projector.
        (
            transformers.LlavaConfig(
                text_config=_TEXT,
                vision_config={"model_type": "clip_vision_model", "num_hidden_layers": 1},
            ),
            (4 * 8192 + 3 * (4096 + 11008)) + (4 * 1536 + 2 * (768 + 3072)) + (4864 + 8192),
        ),
    ],
    ids=["encoder-decoder", "vision-language"],
)
def test_lora_is_planned_for_other_kinds_of_model(tmp_path, capsys, config, adapters):
    config.save_pretrained(tmp_path)
    job = ("--model", tmp_path, "--only", "fsdp2-lora-int4", "--sequence-length", 256)
    (plan,) = planned(capsys, *job).values()
    assert plan["gpu"]["gradients"] == 4 * 16 * adapters // 2  # float32, of rank 16, on two GPUs
    vocabulary = config.get_text_config().vocab_size
    assert 6 <= plan["in_a_pass"]["logits"] / (256 * vocabulary) <= 14
    (twice,) = planned(capsys, *job, "--micro-batch-size", 2).values()
    assert twice["in_a_pass"]["logits"] == 2 * plan["in_a_pass"]["logits"]

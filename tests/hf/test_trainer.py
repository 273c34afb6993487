"""Trainer and accelerate under DeepSpeed and FSDP, through the examples."""

import functools
import json
import re
from importlib import metadata
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

import dsquant
from dsquant import DSQuantError
from tests.engines.deepspeed_jobs import announcements
from tests.hf.engine_jobs import (
    FSDP2,
    example,
    innermost,
    is_sharded,
    launched,
    local_weights,
    losses,
    run_trainer,
)
from tests.support import ROOT, assert_identical

pytestmark = pytest.mark.slow

TRAINERS_SCHEDULER = pytest.mark.skipif(
    metadata.version("transformers") == "5.1.0",
    reason="that Trainer starts no DeepSpeed engine unless the config has a scheduler",
)
AUTO = "auto"
ADAMW = {"type": "adamw", "params": {"lr": AUTO, "betas": AUTO, "eps": AUTO, "weight_decay": AUTO}}
WARMUP = {"warmup_max_lr": AUTO, "warmup_num_steps": AUTO, "total_num_steps": AUTO}


def write_config(folder, stage=2, block=None, zero=None, **more):
    """As people save them: with a byte-order mark, CRLF, a comment and a trailing comma."""
    config = {
        "zero_optimization": {"stage": stage, "reduce_bucket_size": AUTO, **(zero or {})},
        "fp16": {"enabled": AUTO},
        "bf16": {"enabled": AUTO},
        **dict.fromkeys(("train_batch_size", "train_micro_batch_size_per_gpu"), AUTO),
        **dict.fromkeys(("gradient_clipping", "gradient_accumulation_steps"), AUTO),
        **({} if block is None else {"dsquant": {"optimizer": block}}),
        **more,
    }
    text = json.dumps(config, indent=1).removesuffix("\n}") + ", // the end\n}"
    path = folder / f"config{len(list(folder.glob('*.json')))}.json"
    path.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    return path


def trains_saves_and_resumes(folder, wrapper, *flags, **launch):
    whole = run_trainer(folder / "whole", *flags, **launch)
    if wrapper == "DeepSpeedEngine":
        assert type(whole.model_wrapped).__name__ == wrapper
        assert whole.model_wrapped.dp_world_size == 2
    else:
        assert is_sharded(whole.model_wrapped, wrapper)
    optimizer = innermost(whole.optimizer)
    assert type(optimizer) is dsquant.AdamW
    assert dsquant.memory_report(optimizer).codes > 0
    decays = [group["weight_decay"] for group in optimizer.param_groups]
    # DeepSpeed drops the group that adapters leave empty.
    assert decays == ([0.1] if "--lora" in flags and "--deepspeed" in flags else [0.1, 0.0])

    resume = ("--resume_from_checkpoint", folder / "whole/checkpoint-2")
    resumed = run_trainer(folder / "resumed", *flags, *resume, **launch)
    assert losses(resumed) == losses(whole)
    assert_identical(local_weights(resumed.model), local_weights(whole.model))
    torch.distributed.barrier()
    return [path.name for path in (folder / "whole").glob("*.safetensors")]


ZERO3 = {"stage3_gather_16bit_weights_on_model_save": True, "stage3_prefetch_bucket_size": AUTO}


@pytest.mark.transformers_versions
@TRAINERS_SCHEDULER
def test_trainer_with_its_own_optimizer_offloaded(ranks, tmp_path):
    flags = ("--deepspeed", ROOT / "examples/zero2_offload.json")
    saved, _ = ranks(2).run(trains_saves_and_resumes, tmp_path, "DeepSpeedEngine", *flags)
    assert saved == ["model.safetensors"]


@pytest.mark.transformers_versions
@pytest.mark.parametrize("lora", [(), ("--lora",)])
def test_trainer_with_the_configs_optimizer_and_scheduler(ranks, tmp_path, lora):
    scheduler = {"type": "WarmupDecayLR", "params": WARMUP}
    config = write_config(tmp_path, 3, {"bits": 4}, ZERO3, optimizer=ADAMW, scheduler=scheduler)
    flags = ("--deepspeed", config, "--warmup_steps", 2, *lora)
    (saved,), _ = ranks(2).run(trains_saves_and_resumes, tmp_path, "DeepSpeedEngine", *flags)
    assert all(weight.numel() for weight in load_file(tmp_path / "whole" / saved).values())


def fsdp_flags(folder, **settings):
    (folder / "fsdp.json").write_text(json.dumps(settings))
    return "--fsdp", "--fsdp_config", folder / "fsdp.json"


@pytest.mark.parametrize(
    ("version", "kind", "lora"),
    # FSDP1's full state dicts crash on CPU ranks, with any optimizer.
    [(1, "SHARDED", ()), (2, "FULL", ()), (2, "SHARDED", ("--lora",))],
)
def test_trainer_under_fsdp(ranks, tmp_path, version, kind, lora):
    settings = {"state_dict_type": f"{kind}_STATE_DICT", "sync_module_states": False}
    flags = fsdp_flags(tmp_path, version=version, **settings)
    ranks(2).run(trains_saves_and_resumes, tmp_path, version, *flags, *lora, bits=8)


@pytest.mark.exhaustive
@pytest.mark.transformers_versions  # whose own flags for FSDP differ
@pytest.mark.parametrize(("version", "kind"), [(1, "SHARDED"), (2, "FULL")])
def test_trainer_under_the_fsdp_of_accelerate_launch(ranks, tmp_path, version, kind):
    launch = FSDP2 | {"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": str(version)}
    launch |= {"FSDP_STATE_DICT_TYPE": f"{kind}_STATE_DICT", "FSDP_USE_ORIG_PARAMS": "true"}
    ranks(2).run(trains_saves_and_resumes, tmp_path, version, bits=8, **launch)


def decays_as_trainers_own(folder, stock, split, unsplit, named):
    def run(config):
        flags = ("--deepspeed", config, "--weight_decay", 5, "--save_strategy", "no")
        trainer = run_trainer(folder, *flags, "--adam_epsilon", 1e-5, "--adam_beta1", 0.8)
        return local_weights(trainer.model), innermost(trainer.optimizer)

    expected, optimizer = run(stock)
    assert type(optimizer) is torch.optim.AdamW
    with announcements() as lines:
        torch.testing.assert_close(run(split)[0], expected, rtol=0, atol=1e-5)
        assert len(run(unsplit)[1].param_groups) == 1
        assert len(run(named)[1].param_groups) == 1
    return [line for line in lines if "norms and biases" in line]


@pytest.mark.transformers_versions
@TRAINERS_SCHEDULER
def test_the_configs_optimizer_gets_trainers_no_decay_split(ranks, tmp_path):
    configs = [
        write_config(tmp_path),
        write_config(tmp_path, block={"bits": 32}, optimizer=ADAMW),
        write_config(tmp_path, block={"no_decay_split": False}, optimizer=ADAMW),
        write_config(tmp_path, optimizer={**ADAMW, "type": "DSQuantAdamW"}),
    ]
    told, _ = ranks(2).run(decays_as_trainers_own, tmp_path, *configs)
    of_split, of_named = told
    assert "takes weight decay off" in of_split
    assert "have weight decay too" in of_named


def through_trainers_seam(folder, *flags):
    """The manual's lines, in place of the example's call."""
    import transformers

    import dsquant.hf.trainer  # before the patch below

    manual = (ROOT / "docs/training/trainer.md").read_text()
    snippet = next(s for s in re.findall(r"```python\n(.*?)```", manual, re.S) if "Trainer(" in s)
    snippet = snippet.replace("from transformers import Trainer", "")

    def make(model, args, train_dataset, Trainer=transformers.Trainer):
        names = dict(model=model, args=args, data=train_dataset, Trainer=Trainer)
        exec(snippet, names)
        return names["trainer"]

    with mock.patch.object(transformers, "Trainer", make):
        trainer = run_trainer(folder, *flags, "--save_strategy", "no", "--adam_beta2", 0.95)
    optimizer = innermost(trainer.optimizer)
    assert dsquant.memory_report(optimizer).codes > 0
    keys = ("bits", "initial_lr", "betas", "weight_decay")
    groups = [tuple(group[key] for key in keys) for group in optimizer.param_groups]
    return type(trainer.model_wrapped).__name__, groups


@pytest.mark.parametrize(
    "wrapper",
    [
        "FSDPLlamaForCausalLM",
        pytest.param(
            "DeepSpeedEngine", marks=[pytest.mark.transformers_versions, TRAINERS_SCHEDULER]
        ),
    ],
)
def test_trainer_optimizer_takes_the_training_arguments(ranks, tmp_path, wrapper):
    flags = fsdp_flags(tmp_path, version=2)
    if wrapper == "DeepSpeedEngine":  # with offload, and without a block
        offload = {"offload_optimizer": {"device": "cpu"}}
        flags = ("--deepspeed", write_config(tmp_path, zero=offload))
    found, _ = ranks(2).run(through_trainers_seam, tmp_path, *flags)
    kinds = [(8, 0.1), (8, 0.0), (32, 0.1)]
    assert found == (wrapper, [(bits, 3e-3, (0.9, 0.95), decay) for bits, decay in kinds])


def refuses(message, run, *arguments):
    with pytest.raises(DSQuantError, match=message):
        run(*arguments)


def test_trainers_mistakes_are_named(ranks, tmp_path):
    both = write_config(tmp_path, optimizer=ADAMW)
    offloaded = write_config(tmp_path, block={}, zero={"offload_optimizer": {"device": "cpu"}})
    for message, run, *flags in [
        ("ignores optimizer_cls_and_kwargs", through_trainers_seam, "--deepspeed", both),
        ("Adafactor", through_trainers_seam, "--optim", "adafactor"),
        ("Adafactor", run_trainer, "--deepspeed", offloaded, "--optim", "adafactor"),
        ("Did you mean 'dsquant'", run_trainer, "--deepspeed", write_config(tmp_path, dsqant={})),
        ("bits=3", run_trainer, "--deepspeed", write_config(tmp_path, block={"bits": 3})),
    ]:
        ranks(2).run(refuses, message, run, tmp_path, *flags)


def accelerate_trains_and_resumes(folder, ours, **launch):
    def run(name, steps, *flags):
        """`ours` puts dsquant's optimizer into the script, as a user would."""
        cls = functools.partial(dsquant.AdamW, bits=4) if ours else torch.optim.AdamW
        with launched(**launch), mock.patch.object(torch.optim, "AdamW", cls):
            flags = ("--steps", steps, "--output", folder / name, *flags)
            return example("with_accelerate.py", *flags)

    model, optimizer, whole = run("whole", 4)
    assert type(innermost(optimizer)) is dsquant.AdamW
    assert dsquant.memory_report(innermost(optimizer)).codes > 0
    assert innermost(optimizer).param_groups[0]["lr"] == pytest.approx(3e-3 * 0.99**8)
    assert run("halves", 2)[2] + run("halves", 2, "--resume")[2] == whole
    assert whole[-1] < whole[0]
    return type(model).__name__


@pytest.mark.parametrize("ours", [False, True])
def test_accelerate_does_not_swap_the_optimizer_away_under_offload(ranks, tmp_path, ours):
    zero = {"offload_optimizer": {"device": "cpu"}}
    config = write_config(tmp_path, block=None if ours else {"bits": 8}, zero=zero)
    launch = {"ACCELERATE_USE_DEEPSPEED": "true", "ACCELERATE_DEEPSPEED_CONFIG_FILE": str(config)}
    wrappers = ranks(2).run(accelerate_trains_and_resumes, tmp_path, ours, **launch)
    assert wrappers == ["DeepSpeedEngine"] * 2


@pytest.mark.parametrize("ours", [False, True])
def test_accelerate_under_fsdp(ranks, tmp_path, ours):
    launch = {"ACCELERATE_USE_FSDP": "true", **FSDP2, "bits": None if ours else 8}
    wrappers = ranks(2).run(accelerate_trains_and_resumes, tmp_path, ours, **launch)
    assert wrappers == ["FSDPLlamaForCausalLM"] * 2

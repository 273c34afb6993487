"""The ways in of docs/training/front-ends.md, each in the front end's own environment.

`make test-front-ends` installs those and names this file, which pytest does not collect by itself.
"""

import json

import pytest
import torch
import transformers
import yaml
from torch.utils._pytree import tree_leaves

from tests.hf.support import save_with_tokenizer, tiny
from tests.ranks import free_port
from tests.recipes.commands import run
from tests.support import ROOT, assert_identical

HERE = ROOT / "tests/front_ends"
QUANTIZING = ("-m", "dsquant.run", "--bits", 8, "-m")


def python(front_end, *arguments, cwd, **environment):
    quiet = {"HF_HUB_OFFLINE": "1", "WANDB_MODE": "disabled", "AXOLOTL_DO_NOT_TRACK": "1"}
    quiet |= {"HF_DATASETS_CACHE": str(cwd / "cache"), "MODELSCOPE_CACHE": str(cwd / "cache")}
    executable = ROOT / f".venvs/{front_end}/bin/python"
    return run(executable, *arguments, cwd=cwd, PYTHONPATH=str(ROOT), **quiet, **environment)


@pytest.fixture
def model(tmp_path):
    save_with_tokenizer(tiny("llama", pad_token_id=0), folder := tmp_path / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, pad_token="w0", eos_token="w2")
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def data(tmp_path):
    rows = ({"instruction": f"w{3 + n}", "input": "", "output": f"w{20 + n} w9"} for n in range(16))
    (path := tmp_path / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def has_codes(state):
    return any(torch.is_tensor(leaf) and leaf.dtype == torch.uint8 for leaf in tree_leaves(state))


def assert_quantized_and_resumed(whole, resumed):
    """Both are files of the optimizer's state after the last step."""
    whole, resumed = (torch.load(path, weights_only=False) for path in (whole, resumed))
    whole, resumed = (each.get("optimizer_states", [each])[0] for each in (whole, resumed))
    assert has_codes(whole["state"])
    assert {state["step"].item() for state in resumed["state"].values()} == {4}
    assert_identical(resumed["state"], whole["state"])


def trains_and_resumes(train, folder):
    """`train(output, checkpoint)` takes four steps under Trainer, and saves every second."""
    train(folder / "whole", None)
    train(folder / "resumed", folder / "whole/checkpoint-2")
    assert not (folder / "resumed/checkpoint-2").exists()
    states = (folder / name / "checkpoint-4/optimizer.pt" for name in ("whole", "resumed"))
    assert_quantized_and_resumed(*states)


@pytest.mark.parametrize("kind", ["SFT", "DPO", "GRPO", "Reward"])
def test_trl_with_qlora(tmp_path, model, kind):
    def train(output, checkpoint):
        resume = ("--resume", checkpoint) if checkpoint else ()
        python("trl", HERE / "trl_job.py", kind, model, output, *resume, cwd=tmp_path)

    trains_and_resumes(train, tmp_path)
    assert json.loads((tmp_path / "whole/packed.json").read_text()) == {"policy": 7}


@pytest.mark.parametrize("stage", [2, 3])
def test_trl_dpo_with_the_block_shrinks_the_reference_alone(tmp_path, model, stage):
    config = {"train_micro_batch_size_per_gpu": "auto", "zero_optimization": {"stage": stage}}
    config["dsquant"] = {"optimizer": {"bits": 8}, "weights": {"format": "int8"}}
    (tmp_path / "ds.json").write_text(json.dumps(config))
    job = (HERE / "trl_job.py", "DPO", model, tmp_path / "run", "--deepspeed", "ds.json")
    rank = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1"}
    output = python("trl", *job, cwd=tmp_path, MASTER_PORT=str(free_port()), **rank)
    assert "8-bit AdamW state takes" in output
    assert json.loads((tmp_path / "run/packed.json").read_text()) == {"policy": 0, "reference": 7}


def test_axolotl(tmp_path, model, data):
    def train(output, checkpoint):
        config = {
            "base_model": str(model),
            "datasets": [{"path": str(data), "type": "alpaca"}],
            "dataset_num_proc": 1,
            "output_dir": str(output),
            "resume_from_checkpoint": checkpoint and str(checkpoint),
            "optimizer": "adamw_torch",
            "learning_rate": 1e-3,
            "micro_batch_size": 2,
            "gradient_accumulation_steps": 1,
            "sequence_len": 128,
            "max_steps": 4,
            "save_steps": 2,
            "bf16": False,
            "fp16": False,
        }
        (tmp_path / "job.yaml").write_text(yaml.safe_dump(config))
        python("axolotl", *QUANTIZING, "axolotl.cli.train", "job.yaml", cwd=tmp_path)

    trains_and_resumes(train, tmp_path)


def test_llamafactory(tmp_path, model, data):
    def train(output, checkpoint):
        config = {
            "model_name_or_path": str(model),
            "stage": "sft",
            "do_train": True,
            "finetuning_type": "full",
            "dataset": "ours",
            "dataset_dir": str(tmp_path),
            "template": "empty",
            "output_dir": str(output),
            "resume_from_checkpoint": checkpoint and str(checkpoint),
            "per_device_train_batch_size": 2,
            "max_steps": 4,
            "save_steps": 2,
            "report_to": "none",
        }
        (tmp_path / "job.yaml").write_text(yaml.safe_dump(config))
        launcher = ("-m", "torch.distributed.run", "--standalone")
        job = (*QUANTIZING, "llamafactory.launcher", "job.yaml")
        python("llamafactory", *launcher, *job, cwd=tmp_path)

    (tmp_path / "dataset_info.json").write_text(json.dumps({"ours": {"file_name": data.name}}))
    trains_and_resumes(train, tmp_path)


def test_swift(tmp_path, model, data):
    def train(output, checkpoint):
        job = ("--model", model, "--model_type", "llama", "--template", "default")
        job += ("--dataset", data, "--tuner_type", "full", "--torch_dtype", "float32")
        job += ("--output_dir", output, "--add_version", "false", "--report_to", "none")
        job += ("--max_steps", 4, "--save_steps", 2, "--gradient_accumulation_steps", 1)
        job += ("--use_cpu", "true", "--dataloader_num_workers", 0, "--check_model", "false")
        job += ("--resume_from_checkpoint", checkpoint) if checkpoint else ()
        python("swift", *QUANTIZING, "swift.cli.sft", *job, cwd=tmp_path)

    trains_and_resumes(train, tmp_path)


def test_lightning(tmp_path):
    python("lightning", HERE / "lightning_job.py", "whole", cwd=tmp_path)
    python("lightning", HERE / "lightning_job.py", "resumed", "whole/step=2.ckpt", cwd=tmp_path)
    assert not (tmp_path / "resumed/step=2.ckpt").exists()
    assert_quantized_and_resumed(*(tmp_path / run / "step=4.ckpt" for run in ("whole", "resumed")))


def test_verl_builds_the_optimizer_from_its_config(tmp_path):
    python("verl", HERE / "verl_job.py", "state.pt", cwd=tmp_path)
    assert has_codes(torch.load(tmp_path / "state.pt")["state"])


def test_torchtitan_steps_and_resumes_its_container(tmp_path):
    job = (HERE / "torchtitan_job.py", ROOT / "docs/training/front-ends.md")
    python("torchtitan", *job, "whole", cwd=tmp_path)
    python("torchtitan", *job, "resumed", "whole/step-2", cwd=tmp_path)
    assert_quantized_and_resumed(*(tmp_path / run / "last.pt" for run in ("whole", "resumed")))

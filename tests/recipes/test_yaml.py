"""The YAML config, as far as it is checked before any rank starts."""

import re

import pytest

from dsquant import DSQuantError, cli
from dsquant.cli.train.fsdp_settings import read_config

OPTIMIZER = "optimizer: {type: DSQuantAdamW}\n"
VALID = f"strategy: fsdp2\n{OPTIMIZER}"


@pytest.fixture
def file(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "config.yaml").write_text(text, encoding=encoding)
        return tmp_path / "config.yaml"

    return write


def test_the_command_line_replaces_lr_and_bits(file):
    path = file("strategy: ddp\noptimizer: {type: DSQuantAdamW, params: {lr: 1, eps: 1e-6}}")
    assert read_config(path, 0.5, 4).optimizer["params"] == {"lr": 0.5, "eps": 1e-6, "bits": 4}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "should hold keys and values"),
        (OPTIMIZER, "strategy: is missing"),
        (f"strategy: fsdp\n{OPTIMIZER}", "strategy='fsdp': should be 'fsdp2'"),
        (VALID + "warmup_step: 3", "Did you mean 'warmup_steps'"),
        (VALID + "\tprecision: bf16", "line 3: not valid YAML"),
        ("distributed_type: FSDP", "accelerate launch"),
        ("strategy: ddp\noptimizer: {Type: DSQuantAdamW}", "Did you mean 'type'"),
        (VALID + "micro_batch_size: yes", "micro_batch_size=True"),
        (VALID + "gradient_clipping: 0,5", "gradient_clipping='0,5'"),
        (VALID + "shard_size: 2", "shard_size is for strategy hsdp"),
        (VALID + "batch_size: 8\naccumulation_steps: 1", "not both"),
        (f"strategy: ddp\ncpu_offload: true\n{OPTIMIZER}", "ddp has no cpu_offload"),
        ("strategy: ddp\noptimizer: {type: AdamW}", "unknown type 'AdamW'.*DSQuantAdamW"),
        ("strategy: ddp\noptimizer: {type: DSQuantAdamW, lr: 1}", 'inside "params"'),
        ("strategy: ddp\noptimizer: {type: DSQuantAdamW, params: {bits: 3}}", "bits=3"),
        ('{"zero_optimization": {"stage": 2}}', "pass it as --deepspeed_config"),
    ],
)
def test_a_bad_config_ends_the_command_with_one_line(file, tmp_path, capsys, text, message):
    assert cli.main(["train", "--config", str(file(text)), "--output", str(tmp_path / "run")]) == 2
    assert re.fullmatch(f"dsquant: error: .*config.yaml.*{message}.*\n", capsys.readouterr().err)
    assert not (tmp_path / "run").exists()


def test_the_batch_size_sets_the_accumulation(file):
    config = read_config(file(VALID + "batch_size: 48"))
    assert [config.accumulation_on(ranks) for ranks in (1, 2, 3)] == [6, 3, 2]
    with pytest.raises(DSQuantError, match="48 is not a multiple of micro_batch_size 8 times 4"):
        config.accumulation_on(4)
    config = read_config(file(f"strategy: fsdp1\ncpu_offload: true\nbatch_size: 16\n{OPTIMIZER}"))
    with pytest.raises(DSQuantError, match="cannot accumulate"):
        config.accumulation_on(1)

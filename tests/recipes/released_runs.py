"""Runs with 4-bit state as an earlier release saved them, and the writer of such a fixture.

To write one, copy this file into that release's tests and run it as a module, with the archive's
path. The model's MLP is one wide, so that one matrix has a single column.
"""

import json
import shutil
import sys
import tarfile
import tempfile
from collections.abc import Mapping
from pathlib import Path

import tokenizers
import torch
import transformers
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from dsquant import QuantizedState
from dsquant.tensors import stored
from tests.ranks import RankPool
from tests.recipes.commands import train_in_rank, with_flag

SAVED_AT = 8
ENGINES = "zero2", "zero3", "fsdp2", "fsdp1", "ddp"
OPTIMIZERS = {
    "adamw": {"type": "DSQuantAdamW", "params": {"lr": 1e-3}},
    "high-beta1": {"type": "DSQuantAdamW", "params": {"lr": 1e-3, "betas": [0.99, 0.999]}},
    "sgd": {"type": "DSQuantSGD", "params": {"lr": 1e-2}},
}


def arguments(run, config):
    common = "--model", run.parent / "base", "--data", run.parent / "text.txt"
    return *with_flag(config), *common, "--sequence-length", 4, "--output", run


def config_of(run):
    return run.with_suffix(".json" if run.name.startswith("zero") else ".yaml")


def moments_in(checkpoint):
    """Each moment of a ZeRO or distributed checkpoint as floats, by its place."""
    if files := sorted(checkpoint.glob("*optim_states.pt")):
        saved = {file.name: torch.load(file, "cpu", weights_only=False) for file in files}
    else:
        with tempfile.NamedTemporaryFile() as whole:
            dcp_to_torch_save(checkpoint, whole.name)
            saved = torch.load(whole.name, weights_only=False)
    return dict(_moments(saved, ""))


def _moments(nest, path):
    for key, value in nest.items() if isinstance(nest, Mapping) else ():
        if key in ("exp_avg", "exp_avg_sq", "momentum_buffer"):
            is_stored = isinstance(value, Mapping)
            values = QuantizedState(stored.unpack(value, key)).dequantize() if is_stored else value
            yield f"{path}/{key}", values
        else:
            yield from _moments(value, f"{path}/{key}")


def _write_inputs(folder):
    words = [f"w{number}" for number in range(16)]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: number for number, word in enumerate(words)}, "w0")
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    fast = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="w2")
    fast.save_pretrained(folder / "base")
    config = transformers.LlamaConfig(
        vocab_size=16,
        hidden_size=8,
        intermediate_size=1,
        num_hidden_layers=1,
        num_attention_heads=1,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder / "base")
    (folder / "text.txt").write_text(" ".join(words[3:] * 20))


def _write_run(run, engine, optimizer, pool):
    optimizer = {**optimizer, "params": {**optimizer["params"], "bits": 4, "min_8bit_size": 0}}
    config = {"strategy": engine, "micro_batch_size": 2}
    if engine.startswith("zero"):
        zero = {"stage": int(engine[-1]), "reduce_bucket_size": 10**5}
        config = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": zero}
    config_of(run).write_text(json.dumps({**config, "optimizer": optimizer}))
    steps = "--steps", SAVED_AT + 1, "--save-every", SAVED_AT
    assert pool.run(train_in_rank, *arguments(run, config_of(run)), *steps) == [None, None]
    saved, last = (run / f"checkpoints/step-{step}" for step in (SAVED_AT, SAVED_AT + 1))
    torch.save([moments_in(saved), moments_in(last)], run.with_suffix(".pt"))
    shutil.rmtree(last)


if __name__ == "__main__":
    torch.manual_seed(0)
    pool = RankPool(2)
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(sys.argv[1], "w:xz") as archive:
        _write_inputs(folder := Path(scratch))
        for engine in ENGINES:
            for name, optimizer in OPTIMIZERS.items():
                _write_run(folder / f"{engine}-{name}", engine, optimizer, pool)
        archive.add(folder, ".")
    pool.stop()

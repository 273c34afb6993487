"""The share of an adapter's gain in held-out loss that each export keeps.

`dsquant train` fits LoRA over a quantized model to Python's language reference. Each export is
opened by transformers, and all losses are computed in float32.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

import dsquant
from dsquant.cli.data import python_documentation
from dsquant.cli.train.corpus import Text
from dsquant.hf import models
from dsquant.hf.export import load_base

LENGTH, COMPRESSED = 128, "compressed-tensors"


def train(model: str, format: str, steps: int, run: Path) -> None:
    config = {"strategy": "fsdp2", "precision": "fp32", "micro_batch_size": 4, "warmup_steps": 5}
    config |= {"optimizer": {"type": "DSQuantAdamW", "params": {"lr": 5e-4}}, "lora": {"rank": 16}}
    path = run.with_suffix(".json")
    path.write_text(json.dumps(config | {"weights": {"format": format}}))
    arguments = ["--config", path, "--model", model, "--steps", steps, "--output", run]
    command = [sys.executable, "-m", "dsquant", "train", "--sequence-length", LENGTH, *arguments]
    subprocess.run(list(map(str, command)), check=True)


def opened(folder: Path, is_compressed: bool) -> Any:
    decoded = {"quantization_config": transformers.CompressedTensorsConfig(dequantize=True)}
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, **decoded if is_compressed else {}
    )
    adapter = folder / "adapter"
    return (
        peft.PeftModel.from_pretrained(model.float(), adapter)
        if adapter.exists()
        else model.float()
    )


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--format", default="int4_zp", help="of the model that is trained over")
    parser.add_argument("--steps", type=int, default=40)
    options = parser.parse_args()
    tokens = models.token_stream(models.load_tokenizer(options.model), python_documentation())
    corpus = Text(tokens, LENGTH, seed=0)
    held_out = corpus.held_out(256)[0].tokens

    def loss_of(model: Any) -> float:
        sums = (models.next_token_loss(model, b).item() * len(b) for b in held_out.split(4))
        return sum(sums) / len(held_out)

    four_bits = {"to": COMPRESSED, "format": "int4_zp"}
    exports = {
        "bf16": {"to": "bf16"},
        "compressed-tensors": {"to": COMPRESSED},
        "compressed-tensors, `--no-merge`": {"to": COMPRESSED, "merge": False},
        "`--format int4_zp`": four_bits,
        "`--format int4_zp --data`": four_bits
        | {"calibration": corpus.batch(0, 16).tokens.split(4)},
    }
    with tempfile.TemporaryDirectory() as folder:
        train(options.model, options.format, options.steps, run := Path(folder, "run"))
        before = loss_of(base := load_base(options.model, adapter := run / "adapter"))
        trained = loss_of(peft.PeftModel.from_pretrained(base, adapter))
        print(f"On {held_out.numel()} tokens: {before:.4f}, with adapters {trained:.4f}")
        print("| Export | MB | Held-out loss | Share of the gain |\n|---|---:|---:|---:|")
        for number, (row, settings) in enumerate(exports.items()):
            output = Path(folder, str(number))
            dsquant.export_model(options.model, output, adapter=adapter, **settings)
            size = sum(file.stat().st_size for file in output.rglob("*.safetensors"))
            loss = loss_of(opened(output, settings["to"] == COMPRESSED))
            share = (before - loss) / (before - trained)
            print(f"| {row} | {size / 1e6:.0f} | {loss:.4f} | {share:.1%} |", flush=True)


if __name__ == "__main__":
    main()

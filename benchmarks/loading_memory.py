"""Peak resident memory of fine-tuning's first steps, on CPUs under Linux.

    torchrun --nproc_per_node 4 benchmarks/loading_memory.py --config configs/fsdp2_adamw8bit.yaml
    python benchmarks/loading_memory.py --qlora bitsandbytes

The first loads a model as `dsquant train` does for a full fine-tune. The second runs the QLoRA
script of peft's documentation for two steps. Both first do so with a tiny model, and subtract what
the process holds after that, since the libraries import much on first use.
"""

import argparse
import gc
import re
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import peft
import torch
import transformers

import dsquant
from dsquant import cli
from dsquant.cli import ranks
from dsquant.cli.train import engines
from dsquant.hf import models
from dsquant.utils.heap import release_free_memory

QUANTIZERS = {
    "bitsandbytes": lambda: transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    ),
    "dsquant": lambda: dsquant.DSQuantConfig("nf4"),
}


def resident(kind: str) -> int:
    return 1024 * int(re.search(rf"{kind}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def tiny_model() -> tempfile.TemporaryDirectory[str]:
    """Made before the ranks start, after which only rank 0 would save it."""
    folder = tempfile.TemporaryDirectory()
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=64, num_hidden_layers=1, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder.name)
    return folder


def peak_of(job: Callable[[str], int], tiny: str, model: str) -> tuple[int, int]:
    job(tiny)
    gc.collect()
    release_free_memory()
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
    before, result = resident("VmRSS"), job(model)
    return resident("VmHWM") - before, result


def load_into_shards(engine: engines.Engine, name: str) -> int:
    """Gives the whole model's bytes. DeepSpeed's engine would go on to make the optimizer."""
    dtype, place = engine.shards()
    model = models.load_causal(name, format=None, dtype=dtype, place=place)
    if engine.name == "PyTorch":
        engine.trainer(model)
    return dtype.itemsize * sum(getattr(p, "ds_numel", p.numel()) for p in model.parameters())


def qlora(library: str, name: str) -> int:
    """Gives the model's footprint once it is loaded."""
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, quantization_config=QUANTIZERS[library]()
    )
    footprint, model = model.get_memory_footprint(), peft.prepare_model_for_kbit_training(model)
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear")).train()
    optimizers = dsquant.optim if library == "dsquant" else __import__(library).optim
    optimizer = optimizers.AdamW8bit([p for p in model.parameters() if p.requires_grad])
    for _ in range(2):
        models.next_token_loss(model, torch.arange(256)[None] % 64).backward()
        optimizer.step()
        optimizer.zero_grad()
    return footprint


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--qlora", choices=QUANTIZERS)
    options, others = parser.parse_known_args()
    tiny = tiny_model()
    if options.qlora:
        peak, footprint = peak_of(partial(qlora, options.qlora), tiny.name, options.model)
        print(f"{options.qlora}: peak {peak / 1e6:.0f} MB, footprint {footprint / 1e6:.1f} MB")
        return
    engine = engines.choose(cli.parse(["train", *others]))
    ranks.prepare_environment()
    engine.start_ranks(False)
    peak, whole = peak_of(partial(load_into_shards, engine), tiny.name, options.model)
    print(f"Peak {peak / 1e6:.0f} MB, {peak / whole:.2f} of the model's {whole / 1e6:.0f} MB")


if __name__ == "__main__":
    main()

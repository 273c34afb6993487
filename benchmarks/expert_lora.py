"""Peak memory and time of a LoRA step on a mixture of experts, with gradient checkpointing.

The model is a Qwen3-MoE with random weights. Each row runs in a process of its own, and its peak
covers loading too. What the process held after a step on a tiny model is subtracted, since
the libraries import much on first use.
"""

import argparse
import json
import multiprocessing
import resource
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import peft
import psutil
import safetensors.torch
import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion

import dsquant

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
VOCABULARY = 8192


def write_model(folder: Path, experts: int) -> int:
    """Gives its bytes. It is written a tensor at a time, since it may be larger than memory."""
    config = transformers.Qwen3MoeConfig(
        vocab_size=VOCABULARY,
        hidden_size=1024,
        moe_intermediate_size=512,
        num_hidden_layers=8,
        num_attention_heads=8,
        num_key_value_heads=2,
        num_experts=experts,
        num_experts_per_tok=4,
        use_cache=False,
        dtype=torch.bfloat16,
    )
    config.save_pretrained(folder)
    with torch.device("meta"):
        model = transformers.Qwen3MoeForCausalLM(config)
    noise, file_of = (0.02 * torch.randn(2**24)).bfloat16(), {}

    def values(empty: torch.Tensor) -> torch.Tensor:
        start = int(torch.randint(2**23, ()))
        return noise[start : start + empty.numel()].view(empty.shape) + (empty.dim() == 1)

    for number, (name, empty) in enumerate(model.state_dict().items()):
        stored = revert_weight_conversion(model, {name: empty})
        tensors, file = {key: values(each) for key, each in stored.items()}, f"{number}.safetensors"
        safetensors.torch.save_file(tensors, folder / file, {"format": "pt"})
        file_of |= dict.fromkeys(stored, file)
    index = {"metadata": {}, "weight_map": file_of}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return 2 * model.num_parameters()


def train(model: Any, stacks: list[str] | None, rank: int, steps: int, length: int) -> list[float]:
    """The seconds of each step."""
    model.gradient_checkpointing_enable()
    adapters = peft.LoraConfig(r=rank, target_modules=ATTENTION, target_parameters=stacks)
    model = peft.get_peft_model(model, adapters).train()
    optimizer, seconds = dsquant.AdamW([p for p in model.parameters() if p.requires_grad]), []
    torch.manual_seed(0)
    for _ in range(steps):
        tokens = torch.randint(model.config.vocab_size, (1, length), device=model.device)
        began = time.perf_counter()
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        assert loss.isfinite()
        seconds.append(time.perf_counter() - began)
    return seconds


def measure(
    folder: Path, format: str | None, stacks: list[str] | None, options: argparse.Namespace
) -> tuple[int, int, float]:
    """The peak bytes after loading and in all, and the median seconds of a step."""
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    dtype, model_class = getattr(torch, options.dtype), transformers.Qwen3MoeForCausalLM
    sizes = {"vocab_size": 64, "hidden_size": 64, "moe_intermediate_size": 64, "num_experts": 8}
    train(model_class(model_class.config_class(num_hidden_layers=1, **sizes)), stacks, 1, 1, 8)
    libraries = psutil.Process().memory_info().rss

    def peak() -> int:
        if device.type != "cpu":
            return torch.accelerator.max_memory_allocated()
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - libraries

    if format:
        model = dsquant.load_model(folder, format, dtype=dtype, device=device, experts=True)
    else:
        model = model_class.from_pretrained(folder, dtype=dtype).to(device)
    loaded, seconds = peak(), train(model, stacks, options.rank, options.steps + 1, 512)
    return loaded, peak(), statistics.median(seconds[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--experts", type=int, default=80)
    parser.add_argument("--rank", type=int, default=8)
    parser.add_argument("--steps", type=int, default=3, help="timed, after one that is not")
    parser.add_argument("--dtype", default="bfloat16", help="what the models compute in")
    parser.add_argument("--formats", nargs="+", default=["none", "int4"])
    parser.add_argument("--adapters", nargs="+", default=["attention", "experts"])
    options = parser.parse_args()
    context = multiprocessing.get_context("forkserver")  # a peak would be inherited otherwise
    with tempfile.TemporaryDirectory() as folder, context.Pool(1, maxtasksperchild=1) as pool:
        size = pool.apply(write_model, (Path(folder), options.experts))
        print(f"{size / 2e9:.2f} billion parameters, {size / 1e6:.0f} MB in bf16")
        print("| Adapters | Weights | Loading, MB | Peak, MB | Of the bf16 model | Step, s |")
        print("|---|---|---:|---:|---:|---:|")
        for adapters in options.adapters:
            for format in (None if name == "none" else name for name in options.formats):
                stacks = STACKS if adapters == "experts" else None
                loaded, peak, seconds = pool.apply(measure, (Path(folder), format, stacks, options))
                print(
                    f"| {adapters} | {format or options.dtype} | {loaded / 1e6:.0f} | "
                    f"{peak / 1e6:.0f} | {peak / size:.2f} | {seconds:.1f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()

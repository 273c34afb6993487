"""Whole training steps on one rank: their time and peak memory, and the bytes that stay alive."""

import argparse
import ctypes
import gc
import os
import re
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
import transformers
from step_time import DEVICE, medians
from torch.distributed.fsdp import fully_shard

import dsquant
import dsquant.deepspeed
from dsquant.deepspeed import compat
from dsquant.hf import models

# step(look) runs one training step, and calls look() on entering the optimizer's step.
Step = Callable[..., None]


def llama(width: int, layers: int) -> torch.nn.Module:
    config = transformers.LlamaConfig(
        vocab_size=8192,
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=layers,
        num_attention_heads=width // 64,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config).to(DEVICE)


def under_zero(
    model: torch.nn.Module, tokens: torch.Tensor, stage: int, optimizer: Any, **more: Any
) -> Step:
    zero = {"stage": stage, "reduce_bucket_size": 2**16, **more.pop("zero", {})}
    config = {"train_batch_size": 1, "optimizer": optimizer, "zero_optimization": zero, **more}
    engine = deepspeed.initialize(model=model, config=config)[0]

    def step(look: Callable[[], Any] = lambda: None) -> None:
        engine.backward(models.next_token_loss(engine, tokens))
        with engine.basic_optimizer.register_step_pre_hook(lambda *_: look()):
            engine.step()

    step.close, step.optimizer = engine.destroy, engine.basic_optimizer
    return step


def under_torch(model: torch.nn.Module, tokens: torch.Tensor, factory: Any, shard: bool) -> Step:
    for module in (*models.blocks(model), model) if shard else ():
        fully_shard(module)
    optimizer = factory(model.parameters())

    def step(look: Callable[[], Any] = lambda: None) -> None:
        models.next_token_loss(model, tokens).backward()
        look()
        optimizer.step()
        optimizer.zero_grad()

    step.optimizer = optimizer
    return step


def live_bytes(on_host: bool) -> int:
    """Of every tensor that Python can reach, and every gradient; or only of those on the host."""
    gc.collect()
    tensors = [each for each in gc.get_objects() if issubclass(type(each), torch.Tensor)]
    tensors += [tensor.grad for tensor in tensors if tensor.is_leaf and tensor.grad is not None]
    tensors = [tensor for tensor in tensors if tensor.is_cpu or not on_host]
    plain = (t for t in tensors if type(t) in (torch.Tensor, torch.nn.Parameter) and not t.is_meta)
    return sum({s.data_ptr(): s.nbytes() for s in (t.untyped_storage() for t in plain)}.values())


def bytes_per_parameter(
    start: Callable[[torch.nn.Module, torch.Tensor], Step], on_host: bool = False
) -> str:
    live = partial(live_bytes, on_host)
    before, model = live(), llama(512, 4).bfloat16()
    count, entering = sum(param.numel() for param in model.parameters()), []
    step = start(model, torch.zeros(1, 2, dtype=torch.long, device=DEVICE))
    step()
    step(lambda: entering.append(live()))
    result = f"{(live() - before) / count:.2f} / {(max(entering) - before) / count:.2f}"
    getattr(step, "close", lambda: None)()
    return result


def memory_tables() -> None:
    print("\nBytes a parameter in all, bf16 weights: between steps / entering the step.\n")
    print("| Without an engine | 8 bits | 4 bits |\n|---|---:|---:|")
    for options in ({}, {"gradient_release": True}, {"master_bits": 24}, {"master_bits": 32}):
        factories = (partial(dsquant.AdamW, bits=bits, **options) for bits in (8, 4))
        cells = (
            bytes_per_parameter(partial(under_torch, factory=f, shard=False)) for f in factories
        )
        print(f"| {options or 'AdamW'} | {' | '.join(cells)} |")

    print("\n| Under ZeRO | stage 2 | stage 3 | stage 3, small sub-groups |\n|---|---:|---:|---:|")
    zero_rows(on_host=False)


def host_table() -> None:
    print("\nBytes a parameter on the host, with offload: between steps / entering the step.\n")
    print("| On the host | stage 2 | stage 3 | stage 3, small sub-groups |\n|---|---:|---:|---:|")
    zero_rows(on_host=True)


def zero_rows(on_host: bool) -> None:
    masters = {"bf16_master_weights_and_grads": True, "bf16_optimizer_states": True}
    ours = {"type": "DSQuantAdamW"}
    offload = {"offload_optimizer": {"device": "cpu", "pin_memory": True}} if on_host else {}
    for name, optimizer, bf16 in [
        ("fp32 AdamW", {"type": "AdamW", "params": {"torch_adam": True}}, {}),
        ("8-bit state", ours, {}),
        ("8-bit state, bf16 master", ours, masters),
        ("8-bit state, 24-bit master", {**ours, "params": {"master_bits": 24}}, masters),
        ("4-bit state, bf16 master", {**ours, "params": {"bits": 4}}, masters),
    ]:
        start = partial(under_zero, optimizer=optimizer, bf16={"enabled": True, **bf16})
        places = [(2, {}), (3, {}), (3, {"sub_group_size": 10**6})]
        cells = (
            bytes_per_parameter(partial(start, stage=stage, zero=zero | offload), on_host)
            for stage, zero in places
        )
        print(f"| {name} | {' | '.join(cells)} |")


def memory_in_use(peak: bool) -> int:
    """Asking for the present use starts a new peak."""
    if DEVICE == "cuda":
        most = torch.cuda.max_memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        return most if peak else torch.cuda.memory_allocated()
    if not peak:
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def clock(optimizer: torch.optim.Optimizer) -> list[float]:
    """The seconds of each later call of its step."""
    taken: list[float] = []

    def now() -> float:
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    optimizer.register_step_pre_hook(lambda *_: taken.append(-now()))
    optimizer.register_step_post_hook(lambda *_: taken.append(taken.pop() + now()))
    return taken


def time_table(repeats: int) -> None:
    size, length = ((2048, 16), 2048) if DEVICE == "cuda" else ((512, 8), 64)
    tokens = torch.randint(8192, (1, length), device=DEVICE)
    usual, ours = {"type": "AdamW"}, {"type": "DSQuantAdamW"}
    offload = {"zero": {"offload_optimizer": {"device": "cpu"}}}
    pairs = {
        f"ZeRO-{stage}{label}": [
            partial(under_zero, stage=stage, optimizer=each, **more) for each in (usual, ours)
        ]
        for stage, label, more in [(2, "", {}), (3, "", {}), (2, " with offload", offload)]
    }
    factories = partial(torch.optim.AdamW, fused=True), dsquant.AdamW
    pairs["FSDP2"] = [partial(under_torch, factory=each, shard=True) for each in factories]
    print(f"\nA Llama of width {size[0]} and {size[1]} layers, in float32, on {length} tokens.")
    print("Each cell has the engine's usual AdamW / the 8-bit one.\n")
    print("| Engine | Step, ms | Of it the optimizer, ms | Peak MB |\n|---|---:|---:|---:|")
    for name, starts in pairs.items():
        steps, peaks = {}, []
        for number, start in enumerate(starts):
            gc.collect()
            before, steps[number] = memory_in_use(False), start(llama(*size), tokens)
            steps[number]()
            memory_in_use(False)
            steps[number]()
            peaks.append((memory_in_use(True) - before) / 1e6)
        clocks = [clock(step.optimizer) for step in steps.values()]
        whole = medians(steps, repeats).values()
        inner = [1e3 * statistics.median(taken) for taken in clocks]
        cells = ("{:.0f} / {:.0f}".format(*pair) for pair in (whole, inner, peaks))
        print(f"| {name} | {' | '.join(cells)} |")
        for step in steps.values():
            getattr(step, "close", lambda: None)()
        del step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    tables = ["time", "bytes"] + ["host"] * (DEVICE != "cpu")
    parser.add_argument("--tables", nargs="+", choices=tables, default=tables)
    parser.add_argument("--repeats", type=int, default=15)
    args = parser.parse_args()
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    compat.skip_shared_memory_op()
    warnings.simplefilter("ignore", FutureWarning)  # DeepSpeed's, at every collective
    llama(64, 1)
    gc.freeze()  # or each collection would walk all that has been imported
    with tempfile.TemporaryDirectory() as folder:
        backend = dist.get_default_backend_for_device(DEVICE)
        dist.init_process_group(backend, f"file://{folder}/store", rank=0, world_size=1)
        if "time" in args.tables:
            time_table(args.repeats)
        if "bytes" in args.tables:
            memory_tables()
        if "host" in args.tables:
            host_table()
        dist.destroy_process_group()


if __name__ == "__main__":
    main()

"""Generation from NVMe with a random Llama, each contender in a process of its own.

speed   Stock DeepSpeed in bf16 beside dsquant. Bytes are the kernel's count. "I/O" is the time
        spent starting reads and waiting for them, and "compute" is all the rest. The
        checksums are part of the former.
memory  A model that is larger than the process may be (RLIMIT_DATA, which covers the heap and every
        private mapping) is loaded and run. Loading it into memory under that limit is the control.

optimizer_swap.py gives the bytes and the time of a training step.
"""

import argparse
import json
import logging
import multiprocessing
import os
import resource
import statistics
import tempfile
import time
import types
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Any

import cpuinfo
import psutil
import safetensors.torch
import torch
import transformers

STOCK = "stock DeepSpeed bf16"


def write_model(folder: Path, layers: int, width: int) -> int:
    """One file for each layer, all with the same values, so that this is quick. Gives the bytes."""
    config = transformers.LlamaConfig(
        vocab_size=4096,
        hidden_size=width,
        intermediate_size=width * 11 // 4,
        num_hidden_layers=layers,
        num_attention_heads=width // 64,
        dtype="bfloat16",
    )
    config.architectures = ["LlamaForCausalLM"]
    config.save_pretrained(folder)
    with torch.device("meta"):
        shapes = transformers.LlamaForCausalLM(config).state_dict()
    torch.manual_seed(0)
    values: dict[str, torch.Tensor] = {}
    files: dict[str, dict[str, torch.Tensor]] = {}
    for name, meta in shapes.items():
        parts = name.split(".")
        file, role = (parts[2], ".".join(parts[3:])) if "layers" in parts else ("ends", name)
        if role not in values:
            drawn = torch.randn(meta.shape) / 50 if meta.dim() == 2 else torch.ones(meta.shape)
            values[role] = drawn.bfloat16()
        files.setdefault(f"{file}.safetensors", {})[name] = values[role]
    for file, tensors in files.items():
        safetensors.torch.save_file(tensors, folder / file, {"format": "pt"})
    index = {name: file for file, tensors in files.items() for name in tensors}
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": index})
    )
    os.sync()  # or the write-back would compete with the measured reads
    return 2 * sum(meta.numel() for meta in shapes.values())


def start_engine(name: str, folder: Path, width: int) -> Any:
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    torch.distributed.init_process_group(
        backend, store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    offload: dict[str, Any] = {"device": "nvme", "nvme_path": str(folder / "nvme" / name)}
    zero = {"stage": 3, "offload_param": offload}
    config = {"train_batch_size": 1, "bf16": {"enabled": True}, "zero_optimization": zero}
    if name == STOCK:  # this process never imports dsquant
        offload["buffer_size"] = width * max(4096, width * 11 // 4)
        deepspeed.init_distributed(verbose=False)
        keep_alive = transformers.integrations.HfDeepSpeedConfig(config)
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
        del keep_alive
        return deepspeed.initialize(model=model, config=config)[0]
    import dsquant.deepspeed

    logging.getLogger("dsquant").setLevel(logging.WARNING)
    place = dsquant.deepspeed.Partitioner(config)
    model = dsquant.load_model(folder, name, include="*", dtype=place.dtype, place=place)
    return dsquant.deepspeed.inference_engine(model, config)


class TimedHandle:
    def __init__(self, handle: Any) -> None:
        self._handle, self.seconds = handle, 0.0

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def timed(*args: Any) -> Any:
            began = time.perf_counter()
            result = getattr(self._handle, name)(*args)
            self.seconds += time.perf_counter() - began
            return result

        return timed


def generate(name: str, folder: Path, width: int, tokens: int) -> dict[str, Any]:
    """Medians for one token, after the prompt and the pass in which DeepSpeed traces the model."""
    began = time.perf_counter()
    engine = start_engine(name, folder, width)
    loaded = time.perf_counter() - began
    swapper = next(engine.parameters()).nvme_swapper
    reads = swapper.aio_read_handle = TimedHandle(swapper.aio_read_handle)
    marks, checksums = [], types.SimpleNamespace(waited=0.0, worked=0.0)
    if name != STOCK:
        from checksum_clock import ChecksumClock

        checksums = ChecksumClock()

    def mark(*_: Any) -> None:
        if engine.device.type == "cuda":
            torch.cuda.synchronize()
        read = psutil.Process().io_counters().read_bytes
        marks.append((time.perf_counter(), reads.seconds, read, checksums.waited, checksums.worked))

    engine.module.register_forward_hook(mark)
    length = tokens + 2
    prompt = torch.arange(3, 7, device=engine.device)[None]
    output = engine.module.generate(
        prompt, min_new_tokens=length, max_new_tokens=length, do_sample=False, pad_token_id=0
    )
    steps = torch.tensor(marks, dtype=torch.float64).diff(dim=0)[1:]
    seconds, io, read, waited, worked = (statistics.median(column) for column in steps.T.tolist())
    files = sum(file.stat().st_size for file in Path(swapper.swap_folder).iterdir())
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    peak = 1024 * int(status["VmHWM"].split()[0])
    measured = {"seconds": seconds, "io": io, "read": read, "files": files, "loaded": loaded}
    measured |= {"waited": waited / seconds, "worked": worked / seconds}
    return measured | {"peak": peak, "tokens": output[0].tolist()}


def load_in_memory(folder: Path) -> None:
    import dsquant

    dsquant.load_model(folder, "int4", include="*")


def control(folder: Path, limit: int) -> str:
    try:
        apart(limit, load_in_memory, folder)
    except (MemoryError, RuntimeError) as error:  # the latter also if the process aborts
        return f"fails ({type(error).__name__}: {str(error)[:160]})"
    return "succeeds, so the limit is too high to show anything"


def _prepare(limit: int | None) -> None:
    warnings.simplefilter("ignore", FutureWarning)  # DeepSpeed's, at every collective
    transformers.logging.disable_progress_bar()
    if limit:
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))


def apart(limit: int | None, function: Callable[..., Any], *args: Any) -> Any:
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, _prepare, (limit,)) as pool:
        return pool.submit(function, *args).result()


def speed(folder: Path, options: Any) -> None:
    results = {
        name: apart(None, generate, name, folder, options.width, options.tokens)
        for name in (STOCK, *options.formats)
    }
    print(
        "\n| Weights | Swap files, MB | Of bf16's | Read per token, MB | Tokens/s | I/O, ms "
        "| Compute, ms | Speed-up | Checksums, waited | Checksums, CPU |\n|---|" + "---:|" * 9
    )
    stock = results[STOCK]
    for name, run in results.items():
        print(
            f"| {name} | {run['files'] / 1e6:.0f} | {run['files'] / stock['files']:.3f} "
            f"| {run['read'] / 1e6:.0f} | {1 / run['seconds']:.2f} | {run['io'] * 1000:.0f} "
            f"| {(run['seconds'] - run['io']) * 1000:.0f} "
            f"| {stock['seconds'] / run['seconds']:.2f} "
            f"| {run['waited']:.1%} | {run['worked']:.1%} |"
        )


def memory(folder: Path, size: int, options: Any) -> None:
    limit = options.limit * 10**6
    run = apart(limit, generate, "int4", folder, options.width, options.tokens)
    print(
        f"\nLimit {limit / 1e6:.0f} MB. The model is {size / limit:.1f} times that in bf16, and "
        f"its INT4 swap files ({run['files'] / 1e6:.0f} MB) {run['files'] / limit:.1f} times.\n"
        f"Loaded in {run['loaded']:.0f} s; generated {run['tokens']} at "
        f"{1 / run['seconds']:.2f} tokens/s.\n"
        f"Peak resident memory, libraries included: {run['peak'] / 1e6:.0f} MB.\n"
        f"Loading it into memory at INT4 under that limit {control(folder, limit)}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", choices=["speed", "memory"])
    parser.add_argument("--folder", default=".", help="on the disk to measure")
    parser.add_argument("--layers", type=int, help="6 for speed and 48 for memory")
    parser.add_argument("--width", type=int, default=2048, help="a multiple of 256")
    parser.add_argument("--tokens", type=int, help="9 for speed and 2 for memory")
    parser.add_argument("--formats", nargs="+", default=["int8", "int4"], help="for speed")
    parser.add_argument("--limit", type=int, default=1000, help="in MB, for memory")
    options = parser.parse_args()
    is_speed = options.what == "speed"
    options.tokens = options.tokens or (9 if is_speed else 2)
    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        folder = Path(name).absolute()
        size = write_model(folder, options.layers or (6 if is_speed else 48), options.width)
        if is_speed:
            speed(folder, options)
        else:
            memory(folder, size, options)
    print(
        f"\n{size // 2 / 1e6:.0f}M parameters ({size / 1e6:.0f} MB in bf16), batch 1, median of "
        f"{options.tokens} tokens; {cpuinfo.get_cpu_info()['brand_raw']}, "
        f"{torch.get_num_threads()} threads, DeepSpeed {version('deepspeed')}"
    )


if __name__ == "__main__":
    main()

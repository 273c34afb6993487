"""Optimizer offload to NVMe beside stock DeepSpeed, interleaved in one run. Prints a table.

Bytes are the kernel's count for a whole training step, so they include the master weights and any
gradients. Times are those of `engine.step()`, and "I/O" is the part spent waiting for the disk.
The checksums' shares are of the whole training step, whose forward pass is next to nothing here.
"""

import argparse
import logging
import os
import statistics
import tempfile
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import cpuinfo
import deepspeed
import psutil
import torch
from checksum_clock import ChecksumClock

import dsquant.deepspeed
from dsquant.deepspeed.compat import skip_shared_memory_op

OPTIMIZERS = {
    "DeepSpeedCPUAdam fp32": {"type": "AdamW", "params": {}},
    "dsquant AdamW 8-bit": {"type": "DSQuantAdamW", "params": {"bits": 8}},
    "dsquant AdamW 4-bit": {"type": "DSQuantAdamW", "params": {"bits": 4}},
    "dsquant AdamW 8-bit, bf16 master": {"type": "DSQuantAdamW", "params": {"bits": 8}},
}
PARTS = {
    "_prepare_sub_group": "io",
    "_release_sub_group": "io",
    "_optimizer_step": "update",
}


class Vectors(torch.nn.Module):
    """One parameter for each sub-group, with next to no work in the forward pass."""

    def __init__(self, count: int, size: int) -> None:
        super().__init__()
        self.vectors = torch.nn.ParameterList(torch.randn(size) for _ in range(count))

    def forward(self) -> torch.Tensor:
        return sum(vector.square().mean() for vector in self.vectors)


class Contender:
    def __init__(self, name: str, pipelined: bool, folder: str, options: Any) -> None:
        size = 2**options.power // options.sub_groups
        offload = {"device": "nvme", "nvme_path": tempfile.mkdtemp(dir=folder)}
        offload |= {"pipeline_read": pipelined, "pipeline_write": pipelined}
        offload["buffer_count"] = 12 if pipelined else 4  # the fewest that DeepSpeed's Adam takes
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "bf16": {"enabled": True, "bf16_master_weights_and_grads": "bf16 master" in name},
            "optimizer": OPTIMIZERS[name],
            "zero_optimization": {
                "stage": 3,
                "sub_group_size": size,
                "reduce_bucket_size": size,
                "offload_optimizer": offload,
            },
        }
        model = Vectors(options.sub_groups, size)
        self.engine = deepspeed.initialize(
            model=model, model_parameters=model.parameters(), config=config
        )[0]
        self.steps: list[dict[str, float]] = []
        for method, part in PARTS.items():
            zero = self.engine.optimizer
            setattr(zero, method, self._timed(getattr(zero, method), part))

    def _timed(self, function: Callable[..., Any], part: str) -> Callable[..., Any]:
        def timed(*args: Any, **kwargs: Any) -> None:
            began = time.perf_counter()
            function(*args, **kwargs)
            self.steps[-1][part] += time.perf_counter() - began

        return timed

    def step(self, checksums: ChecksumClock) -> None:
        self.steps.append(defaultdict(float))
        began, waited, worked = time.perf_counter(), checksums.waited, checksums.worked
        before = psutil.Process().io_counters()
        self.engine.backward(self.engine())
        self._timed(self.engine.step, "step")()
        whole = time.perf_counter() - began
        self.steps[-1]["waited"] = (checksums.waited - waited) / whole
        self.steps[-1]["worked"] = (checksums.worked - worked) / whole
        after = psutil.Process().io_counters()
        self.steps[-1]["read"] = after.read_bytes - before.read_bytes
        self.steps[-1]["written"] = after.write_bytes - before.write_bytes

    def median(self, part: str) -> float:
        """The first two steps make the state and read it for the first time."""
        return statistics.median(step[part] for step in self.steps[2:])

    def sizes(self) -> tuple[int, int]:
        """Of the moments' files, and of the swap buffers."""
        swapper = self.engine.optimizer.optimizer_swapper
        files = Path(swapper.swap_folder).iterdir()
        moments = [file for file in files if "exp_avg" in file.name or "state" in file.name]
        theirs = sum(buffer.nbytes for buffer in swapper.swap_buffer_manager.all_buffers)
        return sum(f.stat().st_size for f in moments), getattr(swapper, "buffer_bytes", theirs)


def report(contenders: dict[tuple[str, bool], Contender], parameters: int) -> None:
    print(
        "| Optimizer | Pipelined | Moments' files, B/param | Read, B/param | Written, B/param "
        "| Buffers, MB | Step, ms | I/O, ms | Update, ms | Speed-up | Checksums, waited "
        "| Checksums, CPU |\n|---|---|" + "---:|" * 10
    )
    for (name, pipelined), contender in contenders.items():
        stock, (files, buffers) = contenders[next(iter(OPTIMIZERS)), pipelined], contender.sizes()
        sizes = files, contender.median("read"), contender.median("written")
        cells = [name, "yes" if pipelined else "no"]
        cells += [f"{size / parameters:.2f}" for size in sizes] + [f"{buffers / 1e6:.0f}"]
        cells += [f"{contender.median(part) * 1000:.0f}" for part in ("step", "io", "update")]
        cells += [f"{stock.median('step') / contender.median('step'):.2f}"]
        cells += [f"{contender.median(part):.1%}" for part in ("waited", "worked")]
        print(f"| {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", default=".", help="on the disk to measure")
    parser.add_argument("--power", type=int, default=24, help="2**POWER parameters")
    parser.add_argument("--sub-groups", type=int, default=8)
    parser.add_argument("--steps", type=int, default=9)
    options = parser.parse_args()
    if 2**options.power < options.sub_groups * 2**19:
        parser.error("DeepSpeed swaps only sub-groups of at least 2**19 bf16 parameters")

    logging.getLogger(dsquant.__name__).setLevel(logging.WARNING)
    warnings.simplefilter("ignore", FutureWarning)  # DeepSpeed's, at every collective
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    skip_shared_memory_op()
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    torch.distributed.init_process_group(
        backend, store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        contenders = {
            (name, pipelined): Contender(name, pipelined, folder, options)
            for pipelined in (False, True)
            for name in OPTIMIZERS
        }
        checksums = ChecksumClock()
        for _ in range(options.steps + 2):
            for contender in contenders.values():
                contender.step(checksums)
        print(
            f"\n2**{options.power} parameters in {options.sub_groups} sub-groups, bf16, median of "
            f"{options.steps} steps; {cpuinfo.get_cpu_info()['brand_raw']}, "
            f"{torch.get_num_threads()} threads, DeepSpeed {version('deepspeed')}\n"
        )
        report(contenders, 2**options.power)


if __name__ == "__main__":
    main()

"""The stages, the most informative first. Without a card they are rehearsed on simulated GPUs."""

import re
from typing import NamedTuple

from tests.gpu import ROOT


class Stage(NamedTuple):
    name: str
    seconds: int  # its share of the run. What it leaves unused goes to the next
    needs: tuple[str, ...]  # modules
    arguments: tuple[str, ...]  # Python's


KERNEL_TESTS = (
    "tests/kernels/test_update.py",
    "tests/kernels/test_codecs.py",
    "tests/optim/test_paged.py",
    "tests/optim/test_master_bits.py",
    "tests/muon/test_optimizer.py",
    "tests/tensors/test_state.py",
    "tests/kernels/test_integers.py",
    "tests/formats/test_zero_points_and_tables.py",
    "tests/fp_quant/test_kernels.py",
)
# The tests of those files that take a card if there is one.
ON_THE_DEVICE = "(triton or paged or pinning or follow_a_float32_run) and not sm90"
CONFIG_TESTS = [
    f"tests/recipes/test_{kind}.py" for kind in ("configs", "lora", "weight_commands", "nvme")
]
README_CONFIGS = "zero2_adamw8bit.json", "fsdp2_adamw8bit.yaml"
_TINY = "--tiny", "--repeats", "1"
_TESTING = "pytest", "hypothesis"


def engine_tests():
    """The other files that ask for GPUs. The rest may import peers that a runner does not have."""
    files = sorted((ROOT / "tests").rglob("test_*.py"))
    asking = (file for file in files if re.search(rb"\bgpu_(ranks|jobs)\b", file.read_bytes()))
    return [name for file in asking if (name := str(file.relative_to(ROOT))) not in CONFIG_TESTS]


def stages(on_cards, workers, folder):
    """`workers` is the number of processes that may compile kernels at once."""
    pytest = "-m", "pytest", "-q", "-ra", "--tb=short", "-p", "no:cacheprovider"
    parallel = ("--numprocesses", str(workers)) if workers > 1 else ()
    on_device = () if on_cards else ("-m", "tests.simulated_gpu")
    step_time = "benchmarks/step_time.py", "--no-chart", *(() if on_cards else _TINY)
    size = "short" if on_cards else "tiny"
    convergence = "benchmarks/convergence.py", "--no-chart", "--size", size, "--seeds", "1"
    return [
        Stage(
            "kernels",
            240,
            (*_TESTING, "triton"),
            (*pytest, *parallel, "-k", ON_THE_DEVICE, *KERNEL_TESTS),
        ),
        Stage("configs", 330, (*_TESTING, "deepspeed"), (*pytest, "-m", "gpu", *CONFIG_TESTS)),
        Stage("step-time", 180, ("transformers",), (*on_device, *step_time)),
        Stage("launchers", 120, ("deepspeed",), ("-m", "tests.smoke", *README_CONFIGS)),
        Stage(
            "convergence",
            120,
            ("transformers",),
            (*on_device, *convergence, "--within", "1", "--results", str(folder)),
        ),
        Stage(
            "engines",
            180,
            (*_TESTING, "deepspeed"),
            (*pytest, "-m", "gpu", "--continue-on-collection-errors", *engine_tests()),
        ),
    ]

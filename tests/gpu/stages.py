"""The stages, the most informative first. Without a card they are rehearsed on simulated GPUs."""

from typing import NamedTuple


class Stage(NamedTuple):
    name: str
    seconds: int  # its share of the run. What it leaves unused goes to the next
    needs: tuple[str, ...]  # modules
    arguments: tuple[str, ...]  # Python's


KERNEL_TESTS = (
    "tests/kernels",
    "tests/fp_quant/test_kernels.py",
    "tests/optim/test_master_bits.py",
    "tests/optim/test_paged.py",
    "tests/optim/test_replay.py",
    "tests/tensors/test_state.py",
)
CONFIG_TESTS = "tests/recipes/test_configs.py"
README_CONFIGS = "zero2_adamw8bit.json", "fsdp2_adamw8bit.yaml"
_TINY = "--tiny", "--repeats", "1"
_TESTING = "pytest", "hypothesis"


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
            (*pytest, *parallel, "-k", "(triton or paged) and not sm90", *KERNEL_TESTS),
        ),
        Stage("configs", 270, (*_TESTING, "deepspeed"), (*pytest, "-m", "gpu", CONFIG_TESTS)),
        Stage("step-time", 180, (), (*on_device, *step_time)),
        Stage("launchers", 120, ("deepspeed",), ("-m", "tests.smoke", *README_CONFIGS)),
        Stage(
            "convergence",
            120,
            (),
            (*on_device, *convergence, "--within", "1", "--results", str(folder)),
        ),
        Stage(
            "engines",
            240,
            (*_TESTING, "deepspeed"),
            (*pytest, "-m", "gpu", "--ignore", CONFIG_TESTS, "--continue-on-collection-errors"),
        ),
    ]

"""Run every check, and print the results."""

from argparse import Namespace
from collections import Counter
from collections.abc import Iterator

from dsquant.cli.doctor import kernels, nvme, packages
from dsquant.cli.doctor.findings import Finding, in_child_process
from dsquant.errors import ConfigError


def run(options: Namespace) -> int:
    """The exit status: 1 if a check failed."""
    needs = nvme.read_needs(options.swap_folder, options.deepspeed_config)
    if options.swap_size and not needs.folders:
        raise ConfigError("--swap-size needs --swap-folder, or a config that offloads to NVMe")
    counts: Counter[str] = Counter()
    for finding in _findings(needs, options.swap_size):
        print(finding, flush=True)
        counts[finding.status] += 1
    print(f"\n{counts['FAIL']} failed, {counts['warn']} warning(s).")
    return 1 if counts["FAIL"] else 0


def _findings(needs: nvme.Needs, swap_size: int | None) -> Iterator[Finding]:
    yield from packages.versions()
    yield from in_child_process(
        packages.transformers_imports, "Hugging Face", _reinstall("transformers")
    )
    yield from in_child_process(kernels.on_cpu, "CPU kernels", kernels.COMPILER_CURE)
    yield from in_child_process(kernels.on_gpu, "GPU kernels", kernels.GPU_CURE)
    yield from in_child_process(lambda: nvme.deepspeed(needs), "ZeRO", _reinstall("deepspeed"))
    yield nvme.libaio(needs)
    yield nvme.locked_memory(needs)
    yield from (nvme.swap_folder(folder, swap_size) for folder in needs.folders)
    if not needs.folders:
        yield Finding("note", "swap folder", "none was named by --swap-folder or a config")


def _reinstall(name: str) -> str:
    requirement = packages.requirements().get(name, name)
    return f"Run `pip check`, then pip install --force-reinstall --no-deps '{requirement}'"

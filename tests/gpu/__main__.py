"""Test and time dsquant on this machine's GPUs, in 20 minutes at most.

It installs nothing and needs no network. A stage that fails does not stop the others. Without a
GPU it is a rehearsal, on simulated ones and in Triton's interpreter.
"""

import argparse
import importlib.metadata
import importlib.util
import os
import sys
import tempfile
from pathlib import Path

import torch

from tests.gpu import ROOT
from tests.gpu.running import run_stages
from tests.gpu.stages import stages

PACKAGES = "torch", "triton", "deepspeed", "transformers", "bitsandbytes", "torchao", "flashoptim"


def version(package):
    try:
        return f"{package} {importlib.metadata.version(package)}"
    except importlib.metadata.PackageNotFoundError:  # a folder that was copied has no metadata
        return package if importlib.util.find_spec(package) else f"no {package}"


def heading(cards):
    where = f"{cards} x {torch.cuda.get_device_name()}" if cards else ""
    where = where or "A REHEARSAL WITHOUT A GPU, whose results say nothing of one"
    return f"{where}; {', '.join(map(version, PACKAGES))}."


def main():
    cards = torch.cuda.device_count()
    workers = min(len(os.sched_getaffinity(0)), 8) if importlib.util.find_spec("xdist") else 1
    with tempfile.TemporaryDirectory() as scratch:
        known = {stage.name: stage for stage in stages(cards > 0, workers, scratch)}
        parser = argparse.ArgumentParser("python -m tests.gpu", description=__doc__)
        parser.add_argument("stages", nargs="*", help=f"default: {' '.join(known)}")
        parser.add_argument("--output", type=Path, default=ROOT / "runs/gpu", metavar="DIR")
        arguments = parser.parse_args()
        if unknown := [name for name in arguments.stages if name not in known]:
            parser.error(f"no stage is named {unknown[0]}; there are {', '.join(known)}")

        os.environ.update(DSQUANT_TEST_CARDS=str(int(cards > 0)), HF_HUB_OFFLINE="1")
        os.environ["PYTHONPATH"] = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", ".")])
        os.environ.setdefault("OMP_NUM_THREADS", "1")
        arguments.output.mkdir(parents=True, exist_ok=True)
        print(heading(cards), flush=True)
        chosen = [known[name] for name in arguments.stages or known]
        # The time of the stages that are left out goes to the first.
        spare = sum(stage.seconds for stage in known.values() if stage not in chosen)
        chosen[0] = chosen[0]._replace(seconds=chosen[0].seconds + spare)
        results = run_stages(chosen, heading(cards), arguments.output)
    print(f"The report is {arguments.output / 'report.md'}")
    return int(any(result.outcome != "passed" for result in results))


if __name__ == "__main__":
    sys.exit(main())

"""Run a script, a folder or `-m module` on the simulated GPU. A launcher takes this as its script:

torchrun --nproc-per-node 2 -m tests.simulated_gpu launch --config ...
deepspeed --num_accelerators 2 --module tests.simulated_gpu launch --deepspeed_config ...
"""

import os
import runpy
import sys

from tests.simulated_gpu import install

if __name__ == "__main__":
    # DeepSpeed's launcher puts this before the script's own arguments.
    added = [sys.argv.pop(1)] if sys.argv[1].startswith("--local_rank") else []
    as_module = sys.argv[1] == "-m"
    target, *arguments = sys.argv[1 + as_module :]
    sys.argv[:] = target, *added, *arguments
    install()
    if as_module:
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        sys.path.insert(0, os.path.dirname(target))  # as Python does for a script
        runpy.run_path(target, run_name="__main__")

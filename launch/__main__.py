"""`deepspeed launch ...` and `torchrun launch ...` run this, with `dsquant train`'s arguments."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parent.parent))  # works without installing, too

from dsquant.cli import main

sys.exit(main(["train", *sys.argv[1:]]))

"""`make gpu`: everything that needs a GPU, in one command with one report."""

from pathlib import Path

# Not that of tests.support, which imports pytest: the benchmarks run without it.
ROOT = Path(__file__).parents[2]

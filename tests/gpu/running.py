"""Running stages against the clock, and the report that holds what they gave."""

import contextlib
import importlib.util
import signal
import subprocess
import sys
import time
from typing import NamedTuple

import psutil

from tests.gpu import ROOT

LONGEST_STAGE = 580
GRACE = 5  # seconds in which an interrupted pytest can still name its failures
REPORTED_LINES = 120


class Result(NamedTuple):
    name: str
    outcome: str
    seconds: float
    output: str = ""


def run_stage(stage, seconds, log):
    if missing := [name for name in stage.needs if not importlib.util.find_spec(name)]:
        return Result(stage.name, f"not run: needs {', '.join(missing)}", 0)
    began = time.monotonic()
    with log.open("wb") as file:
        command = [sys.executable, "-u", *stage.arguments]
        process = psutil.Popen(command, cwd=ROOT, stdout=file, stderr=subprocess.STDOUT)
    try:
        code = process.wait(seconds)
        outcome = f"failed with exit code {code}" if code else "passed"
    except psutil.TimeoutExpired:
        outcome = "out of time"
        _end(process)
    return Result(stage.name, outcome, time.monotonic() - began, log.read_text(errors="replace"))


def _end(process):
    """A rank that hangs in NCCL outlives its parent, and would keep its card."""
    family = [process, *process.children(recursive=True)]
    process.send_signal(signal.SIGINT)
    psutil.wait_procs([process], GRACE)
    for member in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            member.kill()


def run_stages(stages, heading, folder):
    """The report is written after each stage, so a run that is cut off leaves one too."""
    results, deadline = [], time.monotonic()
    for stage in stages:
        deadline += stage.seconds
        seconds = min(deadline - time.monotonic(), LONGEST_STAGE)
        results.append(run_stage(stage, max(seconds, 0), folder / f"{stage.name}.log"))
        print(f"{stage.name:12}{results[-1].seconds:4.0f} s  {results[-1].outcome}", flush=True)
        (folder / "report.md").write_text(report(heading, results))
    return results


def report(heading, results):
    lines = ["# make gpu", "", heading, "", "| Stage | Seconds | Outcome |", "|---|---:|---|"]
    lines += [f"| {result.name} | {result.seconds:.0f} | {result.outcome} |" for result in results]
    for result in results:
        if ending := result.output.splitlines()[-REPORTED_LINES:]:
            lines += ["", f"## {result.name}", "", "```", *ending, "```"]
    return "\n".join([*lines, ""])

"""The runner behind `make gpu`. The stages themselves take minutes, and are rehearsed by it."""

import subprocess
import sys

import psutil

from tests.gpu import running
from tests.gpu.stages import Stage, stages
from tests.support import ROOT

LEAVES_A_CHILD = """
import signal, subprocess, sys, time
signal.signal(signal.SIGINT, signal.SIG_IGN)
print(subprocess.Popen([sys.executable, "-c", "import time; time.sleep(99)"]).pid)
time.sleep(99)
"""


def test_no_stage_stops_the_rest_and_one_report_holds_them_all(tmp_path, monkeypatch):
    monkeypatch.setattr(running, "GRACE", 0.1)
    results = running.run_stages(
        [
            Stage("hangs", 2, (), ("-S", "-c", LEAVES_A_CHILD)),
            Stage("fails", 60, (), ("-c", "raise SystemExit('the cause')")),
            Stage("lacks", 1, ("json", "no_such_package"), ()),
            Stage("works", 0, (), ("-c", "print('a figure')")),  # in the time that others left
        ],
        "Some GPU",
        tmp_path,
    )
    outcomes = "out of time", "failed with exit code 1", "not run: needs no_such_package", "passed"
    assert tuple(result.outcome for result in results) == outcomes
    report = (tmp_path / "report.md").read_text()
    assert all(text in report for text in ("Some GPU", *outcomes, "the cause", "a figure"))
    child = int(results[0].output)
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE


def test_the_stages_fit_twenty_minutes_and_name_files_that_exist():
    chosen = stages(True, 1, "scratch")
    assert sum(stage.seconds + running.GRACE for stage in chosen) <= 20 * 60
    assert running.LONGEST_STAGE + running.GRACE < 10 * 60
    arguments = {argument for stage in chosen for argument in stage.arguments}
    paths = [path for path in arguments if path.startswith(("tests/", "benchmarks/"))]
    assert len(paths) > 5
    assert all((ROOT / path).exists() for path in paths)


def test_the_stages_are_listed_without_pytest():
    script = "import sys; sys.modules['pytest'] = None; import tests.gpu.running, tests.gpu.stages"
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)

"""Runs with 4-bit state that earlier versions of the format saved, under every engine.

The fixtures are never regenerated. Beside each run are its moments as that version decoded them,
and those of its next step.
"""

import tarfile
from types import SimpleNamespace

import pytest
import torch

from tests.convert.support import convert
from tests.recipes.commands import error_of, losses
from tests.recipes.released_runs import (
    ENGINES,
    OPTIMIZERS,
    SAVED_AT,
    arguments,
    config_of,
    moments_in,
)
from tests.support import ROOT, assert_identical

pytestmark = [pytest.mark.slow, pytest.mark.sampled]


@pytest.fixture
def run(tmp_path, engine, optimizer):
    with tarfile.open(ROOT / "tests/fixtures/four_bit_runs_v1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path / f"{engine}-{optimizer}"


def assert_near(actual, expected, share):
    assert actual.keys() == expected.keys()
    assert expected
    for name, values in expected.items():
        assert (actual[name] - values).norm() <= share * values.norm(), name


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("engine", ENGINES)
def test_a_run_resumes_with_its_moments(ranks, run):
    resume_with_its_moments(ranks, run)


@pytest.mark.parametrize("optimizer", ["high-beta1"])
@pytest.mark.parametrize("engine", ENGINES)
def test_a_run_of_cpu_ranks_resumes_on_gpus(gpu_ranks, run):
    resume_with_its_moments(lambda count: SimpleNamespace(run=gpu_ranks(count).run_script), run)


def resume_with_its_moments(ranks, run):
    saved, after_a_step = torch.load(run.with_suffix(".pt"))
    assert_identical(moments_in(run / f"checkpoints/step-{SAVED_AT}"), saved)
    expected = losses(run)
    resume = *arguments(run, config_of(run)), "--steps", SAVED_AT + 1, "--resume"
    assert error_of(ranks, *resume) is None
    assert losses(run)[-1] == pytest.approx(expected[-1], rel=1e-5)
    # They differ by one rounding to 4 bits. Moments that began again would be further off.
    found = moments_in(run / f"checkpoints/step-{SAVED_AT + 1}")
    assert_near(found, after_a_step, 0.5)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("engine", ENGINES)
def test_a_run_converts_with_its_moments(run, optimizer):
    saved, _ = torch.load(run.with_suffix(".pt"))
    checkpoint = run / f"checkpoints/step-{SAVED_AT}"
    assert_identical(moments_in(convert(checkpoint, run.parent / "32", "--bits", 32)), saved)
    found = moments_in(convert(checkpoint, run.parent / "4", "--bits", 4))
    assert_near(found, saved, 0 if optimizer == "adamw" else 0.03)

"""Compiling the kernels, caching them, and doing without a compiler."""

import json
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import dsquant
from dsquant.kernels import cpu
from tests.kernels.test_update import SHAPES, hostile_run
from tests.support import (
    OTHER_VECTORS,
    ROOT,
    assert_identical,
    backend,
    parameters,
    snapshot,
    train,
)

STEP = """
import torch, dsquant
param = torch.nn.Parameter(torch.zeros(5000))
param.grad = torch.ones(5000)
optimizer = dsquant.AdamW([param], lr=0.5)
optimizer.step()
optimizer.step()
print(dsquant.kernels.backend_for(param.device).NAME, round(param[0].item(), 2))
"""


def start(*arguments, **environment):
    return subprocess.Popen(
        [sys.executable, *arguments],
        env={**os.environ, **{key: str(value) for key, value in environment.items()}},
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


@pytest.fixture
def fresh_toolchain():
    def forget():
        for function in (
            cpu.build.toolchain,
            cpu.build.cache_folder,
            cpu.update_library,
            cpu.codec_library,
        ):
            function.cache_clear()

    forget()
    yield
    forget()


@pytest.mark.exhaustive
@pytest.mark.slow
def test_ranks_that_start_together_share_a_cache_and_repair_it(tmp_path):
    for process in [start("-c", STEP, DSQUANT_CACHE_DIR=tmp_path) for _ in range(3)]:
        assert process.communicate()[0] == "cpu -1.0\n"
    kept, damaged = sorted(tmp_path.iterdir())
    built = kept.stat().st_mtime_ns
    damaged.write_bytes(damaged.read_bytes()[:6000])
    assert start("-c", STEP, DSQUANT_CACHE_DIR=tmp_path).communicate()[0] == "cpu -1.0\n"
    assert kept.stat().st_mtime_ns == built
    assert damaged.stat().st_size > 6000


@pytest.mark.slow
def test_without_a_compiler_it_warns_once_and_still_trains():
    output, errors = start("-W", "always", "-c", STEP, CXX="no-such-compiler").communicate()
    assert output == "reference -1.0\n"
    assert errors.count("reference backend") == 1
    assert "no-such-compiler" in errors
    assert "Install g++" in errors


def test_a_cache_that_cannot_be_written_is_replaced(fresh_toolchain, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("DSQUANT_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert dsquant.QuantizedState.from_float(torch.ones(9)).sum().item() == pytest.approx(9)


def test_a_cache_that_vanishes_or_fails_in_mid_run_is_done_without(
    fresh_toolchain, monkeypatch, tmp_path
):
    def answer(number):
        return cpu.build.load(f'extern "C" int answer() {{ return {number}; }}').answer()

    cache = tmp_path / "cache"
    monkeypatch.setenv("DSQUANT_CACHE_DIR", str(cache))
    assert answer(1) == 1
    shutil.rmtree(cache)
    assert answer(2) == 2
    (library,) = cache.iterdir()
    library.unlink()
    library.mkdir()  # even root cannot write it now
    assert answer(2) == 2
    with pytest.raises(cpu.build.BuildError, match="undeclared|not declared"):
        answer("unknown")


def test_tritons_cache_is_done_without_too(monkeypatch, tmp_path):
    triton = pytest.importorskip("triton")
    from dsquant.kernels.triton import cache

    cache.install()
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    working = triton.runtime.cache.get_cache_manager("ab")
    assert working.put(b"code", "first").startswith(str(tmp_path / "cache"))
    shutil.rmtree(tmp_path / "cache")
    (tmp_path / "cache").touch()
    for manager in (working, triton.runtime.cache.get_cache_manager("cd")):
        manager.put_group("kernel", {"cubin": manager.put(b"code", "cubin")})
        assert Path(manager.get_group("kernel")["cubin"]).read_bytes() == b"code"


def test_shapes_rates_and_steps_cause_no_compile():
    train(dsquant.AdamW(parameters((5000,))), range(1))
    built = cpu.update_library.cache_info().misses
    train(dsquant.AdamW(parameters((77, 130), (9001,)), lr=0.3, betas=(0.5, 0.6)), range(3))
    assert cpu.update_library.cache_info().misses == built


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the flags are for x86")
@pytest.mark.parametrize("flags", OTHER_VECTORS)
def test_the_portable_vector_code_gives_the_same_bits(fresh_toolchain, monkeypatch, flags):
    monkeypatch.setenv("DSQUANT_CXXFLAGS", flags)
    case = (dsquant.AdEMAMix, 4, torch.float16, 24 if "native" in flags else 16, SHAPES, 3, "cpu")
    actual = snapshot(hostile_run(*case))
    assert flags.split()[-1] in cpu.build.toolchain().command
    with backend("reference"):
        assert_identical(actual, snapshot(hostile_run(*case)))


@pytest.mark.slow
def test_triton_compiles_for_sm90_with_wide_loads():
    pytest.importorskip("triton")
    output, errors = start("-m", "tests.kernels.compile_for_sm90", TRITON_INTERPRET=0).communicate()
    assert output, errors
    results = json.loads(output)
    assert len(results) == 12
    for name, result in results.items():
        if name.startswith("update"):
            assert result["wide_loads"] >= 4, name
            assert not result["waits_twice"], name
            assert not result["compiles_again"], name
        assert result["spilled"] == result["shared"] == 0, name


def test_an_unknown_backend_is_refused():
    with backend("cuda"), pytest.raises(dsquant.DSQuantError, match="DSQUANT_BACKEND"):
        train(dsquant.AdamW(parameters((5,))), range(1))

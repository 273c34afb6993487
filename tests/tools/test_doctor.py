"""`dsquant doctor` on a sound machine, and on one that is broken in each way."""

import contextlib
import io
import json
import os
import resource
import sys
import time
from unittest import mock

import pytest
import torch

from dsquant import cli
from dsquant.cli.doctor import kernels, nvme
from dsquant.cli.doctor.findings import Finding, in_child_process
from dsquant.kernels import cpu
from tests.nvme import needs_nvme
from tests.support import ROOT, backend

FAILING = nvme.Needs([ROOT], 2**30)


def doctor(arguments, environment, packages=None):
    """In a rank, with `packages` first on the path. Gives the status, and the lines by subject."""
    with (
        pytest.MonkeyPatch.context() as patch,
        contextlib.redirect_stdout(io.StringIO()) as output,
    ):
        for name, value in environment.items():
            patch.setenv(name, str(value))
        if packages:
            patch.syspath_prepend(packages)
            for name in list(sys.modules):
                if name.removeprefix("dsquant.").startswith(("deepspeed", "transformers")):
                    patch.delitem(sys.modules, name)
        status = cli.main(["doctor", *map(str, arguments)])
    lines = output.getvalue().replace("\n ", " ").splitlines()
    return status, {line[6:22].strip(): " ".join(line.split()) for line in lines}


def script(path, body):
    path.parent.mkdir(exist_ok=True)
    path.write_text(body)
    path.chmod(0o755)


@pytest.mark.slow
def test_a_sound_machine_passes_and_no_op_is_built(ranks, tmp_path):
    ((status, found),) = ranks(1).run(doctor, [], {"TORCH_EXTENSIONS_DIR": tmp_path})
    assert status == 0, found
    assert "the cpu backend built and ran" in found["CPU kernels"]
    assert "supported: " in found["deepspeed"]
    assert found["ZeRO"].startswith("ok")
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


@pytest.mark.slow
def test_each_fault_is_named_with_its_cure(ranks, tmp_path):
    script(tmp_path / "deepspeed.py", "import os\nos.kill(os.getpid(), 9)")
    script(tmp_path / "transformers.py", "import a_missing_dependency")
    script(tmp_path / "deepspeed-0.16.0.dist-info/METADATA", "Name: deepspeed\nVersion: 0.16.0")
    script(tmp_path / "bin/nvidia-smi", "#!/bin/sh\necho 'GPU 0: Some Card (UUID: 1)'")
    environment = {
        "CXX": "no-such-compiler",
        "CFLAGS": "-nostdinc",
        "DSQUANT_CACHE_DIR": tmp_path / "deepspeed.py/cache",
        "CUDA_VISIBLE_DEVICES": "99",
        "PATH": f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}",
    }
    arguments = ["--swap-folder", tmp_path / "deepspeed.py/swap"]
    ranks(1).stop()  # it remembers its compiler
    ((status, found),) = ranks(1).run(doctor, arguments, environment, tmp_path)
    assert status == 1
    for subject, words in {
        "deepspeed": ("FAIL", "0.16.0", "Cure: pip install 'deepspeed"),
        "Hugging Face": ("FAIL", "a_missing_dependency", "Cure: Run `pip check`"),
        "compiler": ("FAIL", "no-such-compiler", "Cure: Install g++"),
        "kernel cache": ("warn", "Cure: Set DSQUANT_CACHE_DIR"),
        "CPU kernels": ("FAIL", "reference backend"),
        "GPU": ("FAIL", "Some Card", "Cure: Check CUDA_VISIBLE_DEVICES"),
        "ZeRO": ("FAIL", "died: Killed", "--force-reinstall"),
        "libaio": ("FAIL", "libaio.h", "Cure: Install libaio-dev"),
        "swap folder": ("FAIL", "deepspeed.py is not a folder", "Cure: Choose"),
    }.items():
        assert all(word in found[subject] for word in words), found[subject]


def limited(folder):
    """As a user whom the limit binds, and who may not write to `folder`."""
    limits, user = resource.getrlimit(resource.RLIMIT_MEMLOCK), os.geteuid()
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (2**15, limits[1]))
    os.seteuid(user or 65534)
    try:
        needs = FAILING, FAILING._replace(folders=[]), FAILING._replace(locked=2**15)
        return [*map(nvme.locked_memory, needs), nvme.swap_folder(folder, None)]
    finally:
        os.seteuid(user)
        resource.setrlimit(resource.RLIMIT_MEMLOCK, limits)


@pytest.mark.slow
def test_a_low_lock_limit_fails_only_a_job_that_swaps(ranks, tmp_path):
    (tmp_path / "closed").mkdir(mode=0o500)
    (found,) = ranks(1).run(limited, tmp_path / "closed")
    assert [finding.status for finding in found] == ["FAIL", "warn", "ok", "FAIL"]
    assert "32.77 kB" in found[0].detail
    assert "ulimit -l" in found[0].cure
    assert "Permission denied" in found[3].detail


def test_a_check_that_hangs_is_ended_and_keeps_what_it_found():
    def check():
        yield Finding("ok", "first", "")
        time.sleep(600)

    *_, last = in_child_process(check, "second", "the cure", seconds=0.2)
    assert last == Finding("FAIL", "second", "no answer in 0.2 seconds", "the cure")


def test_a_kernel_that_gives_wrong_weights_fails():
    def step():
        return kernels.check_step(torch.device("cpu"), "CPU kernels", "")

    with backend(""), mock.patch.object(cpu, "update_library"):  # which then does nothing
        assert step()[::2] == ("FAIL", "the cpu backend's 8-bit AdamW steps are wrong by 2")
    with backend("reference"):
        assert step().status == "warn"


def test_a_package_that_is_missing_is_named():
    from packaging.requirements import Requirement

    from dsquant.cli.doctor.packages import version

    found = version(Requirement("no-such-package>=2"))
    assert found == ("FAIL", "no-such-package", "not installed", "pip install 'no-such-package>=2'")


def test_the_swap_folder_needs_room_and_is_not_made(tmp_path):
    assert "are needed" in nvme.swap_folder(tmp_path / "new", 10**18).detail
    assert nvme.swap_folder(tmp_path / "new", 1).status != "FAIL"
    assert not list(tmp_path.iterdir())


def test_the_dsquant_block_counts_and_is_checked(tmp_path):
    def locked(name, size=10**8, **more):
        offload = {"device": "nvme", "nvme_path": "nvme"}
        zero = {"sub_group_size": size, "offload_optimizer": offload}
        config = {"optimizer": {"type": name}, "zero_optimization": zero, **more}
        (tmp_path / "config.json").write_text(json.dumps(config))
        return nvme.read_needs([], tmp_path / "config.json").locked / 10**8

    assert locked("AdamW") == locked("AdamW", 0) == locked("AdamW", "1e8") == 12 + 2 * 32.5 / 8
    assert locked("AdamW", dsquant={"optimizer": {}}) == locked("DSQuantAdamW") == 4 + 2 * 8.5 / 8
    four_bits = {"optimizer": {"bits": 4}}
    assert locked("Lion", dsquant=four_bits) == locked("DSQuantLion", dsquant=four_bits) == 5.0625
    assert locked("AdamW", dsquant=four_bits) == 4 + 2 * 4.5 / 8
    for betas, bits in [("auto", 4), (["auto"] * 2, 4), ([], 4), ([0.99, "auto"], 6)]:
        adam = {"type": "AdamW", "params": {"betas": betas}}
        assert locked("", dsquant=four_bits, optimizer=adam) == 4 + 2 * (bits + 0.5) / 8
    for block, message in [
        ({"optimizer": {"bits": 5}}, "bits=5"),
        ({"weights": {"format": "int5"}}, "int5"),
        ({"optimiser": {}}, "Did you mean 'optimizer'"),
    ]:
        with pytest.raises(ValueError, match=message):
            locked("AdamW", dsquant=block)


def test_a_config_gives_the_folders_and_the_locked_bytes(tmp_path, capsys):
    needs = nvme.read_needs([], ROOT / "configs/zero3_adamw8bit_nvme.json")
    assert [folder.name for folder in needs.folders] == ["nvme"]
    assert needs.locked == pytest.approx(18.4 * 10**8, rel=0.02)
    assert not nvme.read_needs([], ROOT / "configs/zero2_adamw8bit_offload.json").folders

    path = tmp_path / "config.json"
    for zero, error in [
        ({"sub_group_size": "auto", "offload_param": {"device": "nvme"}}, 'no "nvme_path"'),
        ({"offload_optimizer": "nvme"}, "zero_optimization"),
        ({}, "--swap-size needs --swap-folder"),
    ]:
        path.write_text(json.dumps({"zero_optimization": zero}))
        assert cli.main(["doctor", "--deepspeed_config", str(path), "--swap-size", "1G"]) == 2
        assert error in capsys.readouterr().err


@needs_nvme
def test_the_op_is_found_and_what_would_stop_it_is_named(tmp_path, monkeypatch):
    from dsquant.deepspeed import internals
    from dsquant.deepspeed.nvme import aio

    def op():
        return list(nvme.deepspeed(FAILING))[-1]

    assert op().status == "ok"
    if internals.is_installed(aio.AsyncIOBuilder()):
        pytest.skip("the op came compiled")
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    assert "not compiled yet" in op().detail
    (tmp_path / "async_io/lock").touch()
    assert "would wait" in op().detail
    with mock.patch.dict(os.environ, PATH=str(tmp_path)):
        assert op()[::2] == ("FAIL", "loading it needs ninja, which is not on PATH")
    monkeypatch.setattr(aio, "is_available", aio.is_available.__wrapped__)  # past the cache
    monkeypatch.setenv("LDFLAGS", "-lno-such-library")
    assert op()[::2] == ("FAIL", "DeepSpeed cannot build it")

"""The command as a whole: with the training recipe, under limits, and in bounded memory."""

import json
import resource
import signal
import sys
import threading

import pytest
import torch
import torch.distributed.checkpoint as dcp

from dsquant import DSQuantError, cli
from dsquant.cli.data import python_documentation
from tests.convert import zero_jobs
from tests.convert.support import convert
from tests.engines import deepspeed_jobs
from tests.recipes.commands import losses, train_in_rank
from tests.support import ROOT


def test_a_folder_without_a_checkpoint_is_an_error_without_a_traceback(tmp_path, capsys):
    (tmp_path / "old").mkdir()
    assert cli.main(["convert", str(tmp_path / "old"), str(tmp_path / "new")]) == 2
    assert "old holds no checkpoint" in capsys.readouterr().err


def recipe_config(path, stage, micro_batch_size):
    config = json.loads((ROOT / "configs/zero2_adamw8bit.json").read_text())
    config["zero_optimization"]["stage"] = stage
    config["train_micro_batch_size_per_gpu"] = micro_batch_size
    path.write_text(json.dumps(config))
    return "--deepspeed_config", path


@pytest.mark.sampled
@pytest.mark.slow
@pytest.mark.parametrize("engine", ["ZeRO", "FSDP2"])
def test_the_recipe_resumes_a_converted_checkpoint(ranks, tmp_path, engine):
    (tmp_path / "text.txt").write_text(python_documentation()[0][:2000], encoding="utf-8")
    common = ("--data", tmp_path / "text.txt", "--sequence-length", 8, "--steps", 4)
    if engine == "ZeRO":
        first, second = recipe_config(tmp_path / "a", 2, 6), recipe_config(tmp_path / "b", 3, 4)
        world_size, options = 3, ("--world-size", 3, "--stage", 3)
    else:
        first, second = (("--config", ROOT / f"configs/fsdp2_adamw{n}bit.yaml") for n in (32, 8))
        world_size, options = 2, ("--bits", 8)
    old, new = tmp_path / "old", tmp_path / "new"
    errors = ranks(2).run(train_in_rank, *first, *common, "--output", old, "--save-every", 2)
    convert(old / "checkpoints/step-2", new / "checkpoints/step-2", *options)
    errors += ranks(world_size).run(train_in_rank, *second, *common, "--output", new, "--resume")
    assert not any(errors), errors
    assert dict(losses(new)) == pytest.approx(dict(losses(old)[2:]), rel=2e-3)

    damaged = max((old / "checkpoints/step-4").iterdir(), key=lambda file: file.stat().st_size)
    content = bytearray(damaged.read_bytes())
    content[len(content) // 2] ^= 1
    damaged.write_bytes(content)
    with pytest.raises(DSQuantError, match=f"{damaged.name} has changed since it was saved"):
        convert(old / "checkpoints", tmp_path / "other")


@pytest.mark.slow
@pytest.mark.parametrize("limit", [20_000, 150_000], ids=["scratch", "output"])
def test_a_write_that_fails_halfway_leaves_nothing(ranks, tmp_path, limit):
    ranks(2).run(zero_jobs.save, zero_jobs.config(2), tmp_path / "old", 1)
    arguments = cli.parse(["convert", str(tmp_path / "old"), str(tmp_path / "new"), "--bits", "32"])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limits[1]))
    try:
        with pytest.raises(DSQuantError, match="cannot write .*new: .*File too large"):
            arguments.run(arguments)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(tmp_path.iterdir()) == [tmp_path / "old"]


LAYERS, WIDTH = 24, 1024
PARAMETER_BYTES = 4 * WIDTH**2


def save_large(folder):
    import dsquant.deepspeed  # noqa: F401

    def make():
        return torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH, False) for _ in range(LAYERS)))

    job = zero_jobs.config(3)
    job["zero_optimization"].update(sub_group_size=10**9, reduce_bucket_size=10**7)
    engine = deepspeed_jobs.start(job, model=make())
    engine.backward(engine(torch.randn(4, WIDTH)).sum())
    engine.step()
    engine.save_checkpoint(folder / "zero")
    engine.destroy()

    model = torch.distributed.fsdp.fully_shard(make())
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(4, WIDTH)).sum().backward()
    optimizer.step()
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    dcp.save(state, checkpoint_id=folder / "dcp")


def anonymous_bytes():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith("RssAnon"))


def peak_growth(*arguments):
    """Of the memory that no file backs, and that the system therefore cannot take back."""
    assert cli.main(["convert", *map(str, arguments), "--dry-run"]) == 0  # for its imports
    samples, done = [anonymous_bytes()], threading.Event()

    def sample():
        while not done.wait(0.001):
            samples.append(anonymous_bytes())

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        assert cli.main(["convert", *map(str, arguments)]) == 0
    finally:
        done.set()
        sampler.join()
    return max(samples) - samples[0]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.exhaustive
def test_memory_does_not_grow_with_the_model(ranks, tmp_path):
    """Each single tensor of the ZeRO output is 24 parameters long."""
    from dsquant import QuantizedState

    ranks(2).run(save_large, tmp_path)
    QuantizedState.from_float(torch.ones(5000)).dequantize()  # the first call imports much
    for name, options in (
        ("zero", ("--stage", 2, "--world-size", 1, "--bits", 32)),
        ("dcp", ("--bits", 8)),
    ):
        growth = peak_growth(tmp_path / name, tmp_path / f"new-{name}", *options)
        print(f"{name}: {growth / 1e6:.1f} MB more")
        assert growth < 8 * PARAMETER_BYTES

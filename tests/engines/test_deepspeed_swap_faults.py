"""What goes wrong with a disk, under optimizer offload to NVMe."""

import contextlib
import os
import shutil

import pytest
import torch.distributed as dist

from dsquant import DSQuantError
from tests.convert.support import fingerprint
from tests.engines.deepspeed_jobs import train
from tests.engines.swap_jobs import everything, make_config, start, swap_files
from tests.nvme import file_size_limit, flip_a_bit, needs_nvme
from tests.support import assert_identical, deepspeed_has

pytestmark = [pytest.mark.slow, needs_nvme, pytest.mark.deepspeed_versions]


# Older ops do not report a write that failed inside a file, so the next read's checksum does.
OR_LATER = "" if deepspeed_has("0.20.3") else "|is damaged"
STEPS_TO_FAIL = 2 if OR_LATER else 1


@contextlib.contextmanager
def damage(engine, kind, pattern):
    """Yields what the error must say."""
    file = swap_files(engine, pattern)[2]
    if kind == "full":
        with file_size_limit(2**19):
            yield f"cannot write [0-9]+ bytes of the swap file {file.parent}/.* are free{OR_LATER}"
    elif kind == "gone":
        shutil.rmtree(file.parent)
        yield f"{file.parent}/.*: No such file"
    elif kind == "flipped":
        flip_a_bit(file)
        yield f"{file} is damaged"
    elif kind == "missing":
        file.unlink()
        yield f"{file}: No such file"
    else:
        os.truncate(file, 4096)
        yield f"{file} has 4096 bytes, and [0-9]+ are needed"


STATE, MASTER = "*.state.swp", "*[0-9].tensor.swp"


def fail_in_a_step(folder, pipeline, faults):
    config, saved = make_config(folder, pipeline), folder / "saved"
    engine = start(config)
    train(engine, range(1))
    engine.save_checkpoint(saved, "last")
    before, losses = fingerprint(saved), train(engine, [1])
    for kind, pattern in faults:
        with damage(engine, kind, pattern) as message, pytest.raises(DSQuantError, match=message):
            train(engine, range(2, 2 + STEPS_TO_FAIL))
        with pytest.raises(DSQuantError, match="earlier error.*load the last checkpoint"):
            engine.save_checkpoint(saved, "last")
        with pytest.raises(DSQuantError, match="earlier error"):
            engine.optimizer.step()
        assert fingerprint(saved) == before
        engine = start(config, seed=2)
        engine.load_checkpoint(saved)
        assert train(engine, [1]) == losses


@pytest.mark.parametrize(
    ("pipeline", "faults"),
    [
        ("plain", [("full", STATE), ("missing", STATE), ("short", MASTER), ("flipped", STATE)]),
        ("both", [("gone", STATE), ("short", STATE), ("missing", MASTER), ("flipped", MASTER)]),
    ],
    ids=["plain", "pipelined"],
)
def test_a_fault_names_the_file_and_spares_the_checkpoint(ranks, tmp_path, pipeline, faults):
    ranks(1).run(fail_in_a_step, tmp_path, pipeline, faults)


def fill_up_while_stepping(folder):
    engine = start(make_config(folder))
    step = engine.optimizer.step

    def step_on_a_full_disk():
        with file_size_limit(2**19):
            step()

    engine.optimizer.step = step_on_a_full_disk
    with pytest.raises(DSQuantError, match=r"cannot write [0-9]+ bytes of .*\.state\.swp"):
        train(engine, range(1))


def test_a_short_write_in_the_background_is_reported_by_the_same_step(ranks, tmp_path):
    ranks(1).run(fill_up_while_stepping, tmp_path)


def second_rank_has(limit):
    return file_size_limit(limit) if dist.get_rank() else contextlib.nullcontext()


def fail_on_one_rank(folder):
    """In writing a sub-group, and in reading the last one's state."""
    for message, limit in [
        (f"cannot write .*rank1/{OR_LATER}", 2**19),
        ("rank1/.*No such", 2**40),
    ]:
        engine = start(make_config(folder))
        train(engine, range(1))
        if dist.get_rank() and "No such" in message:
            swap_files(engine, STATE)[-1].unlink()
        with second_rank_has(limit), pytest.raises(DSQuantError, match=message):
            train(engine, range(1, 1 + STEPS_TO_FAIL))
        with pytest.raises(DSQuantError, match="earlier error"):
            engine.optimizer.step()


def test_one_ranks_disk_error_in_training_is_raised_on_all(ranks, tmp_path):
    ranks(2).run(fail_on_one_rank, tmp_path)


def damage_on_one_rank(folder):
    from deepspeed.utils import safe_get_full_fp32_param

    def stepped():
        engine = start(make_config(folder))
        train(engine, range(1))
        return engine

    engine = stepped()
    stale = {file: file.read_bytes() for file in swap_files(engine, STATE)}
    train(engine, [1])
    for file in stale if dist.get_rank() else ():
        file.write_bytes(stale[file])
    with pytest.raises(DSQuantError, match="rank1/.*state.swp is damaged"):
        engine.save_checkpoint(folder / "saved")
    assert not (folder / "saved").exists()
    with pytest.raises(DSQuantError, match="rank1/.*state.swp is damaged"):
        safe_get_full_fp32_param(engine.module.tables[3].weight)

    engine = stepped()
    if dist.get_rank():
        flip_a_bit(swap_files(engine, MASTER)[-1])
    with pytest.raises(DSQuantError, match="rank1/.*tensor.swp is damaged"):
        train(engine, [1])


def test_one_ranks_damage_stops_a_save_a_getter_and_a_step_on_all(ranks, tmp_path):
    ranks(2).run(damage_on_one_rank, tmp_path)


def fail_in_a_save(folder):
    engine, saved = start(make_config(folder)), folder / "saved"
    train(engine, range(1))
    engine.save_checkpoint(saved, "last")
    before = fingerprint(saved)
    train(engine, [1])
    message = "cannot write .*last/bf16_zero_pp_rank_1_.*optim_states.pt: File too large"
    with second_rank_has(2**20), pytest.raises(DSQuantError, match=message):
        engine.save_checkpoint(saved, "last")
    dist.barrier()
    assert fingerprint(saved) == before

    expected = everything(engine)
    engine.save_checkpoint(folder / "again")
    if dist.get_rank():
        swap_files(engine, STATE)[0].unlink()
    with pytest.raises(DSQuantError, match="rank1/.*state.swp: No such file"):
        engine.save_checkpoint(saved, "last")
    assert fingerprint(saved) == before
    engine.load_checkpoint(folder / "again")
    assert_identical(everything(engine), expected)


def test_one_ranks_failed_save_is_raised_on_all_and_replaces_nothing(ranks, tmp_path):
    ranks(2).run(fail_in_a_save, tmp_path)


def fail_at_set_up(folder):
    with second_rank_has(2**19), pytest.raises(DSQuantError, match="cannot write .*rank1/"):
        start(make_config(folder))
    with pytest.raises(DSQuantError, match=f"{folder}/file/nvme.*Not a directory"):
        start(make_config(folder / "file" if dist.get_rank() else folder))
    if not deepspeed_has("0.20.3"):  # where fast_init is ignored
        return
    config = make_config(folder, weights=True, fast_init=True)
    config["zero_optimization"]["sub_group_size"] = 10**6
    config["zero_optimization"]["offload_param"]["buffer_size"] = 300_000
    with pytest.raises(DSQuantError, match="buffer_size of at least 5[0-9]{5}"):
        start(config)


def test_a_full_disk_an_unwritable_folder_and_a_small_buffer_stop_every_rank(ranks, tmp_path):
    (tmp_path / "file").touch()
    ranks(2).run(fail_at_set_up, tmp_path)


def misuse(folder, bits):
    config = make_config(folder)
    engine = start(config, bits=(bits, 8, 8))
    train(engine, range(1))
    engine.save_checkpoint(folder / "saved")
    losses = train(engine, [1])

    config["zero_optimization"]["sub_group_size"] = 10**6
    with pytest.raises(DSQuantError, match="sub_group_size 262144.*dsquant convert"):
        start(config).load_checkpoint(folder / "saved")

    next(iter(engine.basic_optimizer.state.values()))["exp_avg"].zero_()
    with pytest.raises(DSQuantError, match="exp_avg was changed in place while it was on NVMe"):
        engine.save_checkpoint(folder / "other")
    engine.load_checkpoint(folder / "saved")
    assert train(engine, [1]) == losses

    engine.basic_optimizer.state.clear()
    train(engine, [2])
    assert {int(state["step"]) for state in engine.basic_optimizer.state.values()} == {1}


@pytest.mark.parametrize("bits", [8, 32])
def test_state_on_disk_is_not_changed_or_mismatched_in_silence(ranks, tmp_path, bits):
    ranks(1).run(misuse, tmp_path, bits)

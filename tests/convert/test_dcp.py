import pickle
import shutil
from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import dsquant
from dsquant import DSQuantError
from tests.convert import dcp_jobs
from tests.convert.support import (
    STRAYING,
    LeavesAMark,
    announced_size,
    assert_moments_close,
    convert,
    flip_a_bit,
    size_of,
)
from tests.support import assert_identical, floats, parameters, train

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

TORCH = ("torch", 32)
# The wrapper, the optimizer that saves on two ranks, and the one that resumes on so many.
CASES = {
    "adopt": ("fsdp2", TORCH, ("AdamW", 8), 3),
    "adopt, flattened keys": ("fsdp2", TORCH, ("AdamW", 4), 3),
    "leave": ("fsdp2", ("AdamW", 4), TORCH, 3),
    "leave, flattened keys": ("fsdp2", ("AdamW", 8), TORCH, 2),
    "8 to 4": ("fsdp2", ("AdEMAMix", 8), ("AdEMAMix", 4), 3),
    "4 to 32": ("fsdp2", ("AdEMAMix", 4), ("AdEMAMix", 32), 2),
    "32 to 8": ("fsdp2", ("AdamW", 32), ("AdamW", 8), 3),
    "adopt under DDP": ("ddp", TORCH, ("AdamW", 8), 3),
    "adopt with sharded columns": ("tp", TORCH, ("AdamW", 8), 2),
    "8 to 4 with sharded columns": ("tp", ("AdamW", 8), ("AdamW", 4), 2),
    "adopt under FSDP1": ("fsdp1", TORCH, ("AdamW", 8), 2),
    "leave under FSDP1": ("fsdp1", ("AdamW", 8), TORCH, 2),
}


@pytest.mark.sampled
@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_a_fresh_optimizer_loads_the_result(ranks, tmp_path, capsys, case):
    wrapper, source, (kind, bits), world_size = CASES[case]
    flatten = "flattened" in case
    saved = ranks(2).run(dcp_jobs.save, wrapper, *source, tmp_path / "old", flatten)[0]
    options = ("--optimizer", "torch") if kind == "torch" else ("--bits", bits)
    options += ("--wrapper", "fsdp1") if case == "adopt under FSDP1" else ()
    new = convert(tmp_path / "old", tmp_path / "new", *options)
    resumed = ranks(world_size).run(dcp_jobs.resume, wrapper, kind, bits, new, flatten)[0]

    assert_moments_close(resumed[0]["moments"], saved[0]["moments"], bits)
    assert_identical(resumed[0]["weights"], saved[0]["weights"])
    assert [seen["progress"] for seen in resumed] == [seen["progress"] for seen in saved]
    for name, weight in saved[0]["weights"].items():
        move, expected = (run[1]["weights"][name] - weight for run in (resumed, saved))
        assert (move - expected).norm() <= STRAYING[min(bits, source[1])] * expected.norm()
    assert 0 <= announced_size(capsys) - size_of(new) < 250_000


@pytest.mark.slow
def test_there_and_back_resumes_bit_for_bit(ranks, tmp_path):
    saved = ranks(2).run(dcp_jobs.save, "fsdp2", "AdamW", 8, tmp_path / "old")[0]
    plain = convert(tmp_path / "old", tmp_path / "plain", "--optimizer", "torch")
    back = convert(plain, tmp_path / "back", "--bits", 8)
    assert_identical(ranks(2).run(dcp_jobs.resume, "fsdp2", "AdamW", 8, back)[0], saved)
    assert size_of(back) < 1.05 * size_of(tmp_path / "old")


def save(folder, make=torch.optim.AdamW, change=lambda state: None, **settings):
    first, second = parameters((64, 100), (70, 90))
    optimizer = make([{"params": [first]}, {"params": [second]}], **settings)
    train(optimizer, range(2))
    state = optimizer.state_dict()
    change(state)
    dcp.save({"optimizer": state}, checkpoint_id=folder)
    return folder


def test_each_group_takes_its_own_bits(tmp_path):
    new = convert(save(tmp_path / "old"), tmp_path / "new", "--bits", "4,32")
    entries = dcp.FileSystemReader(new).read_metadata().state_dict_metadata
    assert entries["optimizer.state.0.exp_avg.codes"].size == (64, 50)
    assert entries["optimizer.state.1.exp_avg"].size == (70, 90)


def single_job(make, seed):
    """With a packed weight among the model's entries."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(64, 128), nn.Linear(128, 64)).bfloat16()
    dsquant.quantize_weights(model[0])
    optimizer = make(model[1].parameters(), lr=0.01 * seed)
    train(optimizer, range(seed, 4))
    return model, optimizer


def entries_of(job):
    return dict(zip(("model", "optimizer"), get_state_dict(*job), strict=True))


AMSGRAD = partial(torch.optim.AdamW, amsgrad=True)
SGD = partial(torch.optim.SGD, momentum=0.9)


@pytest.mark.parametrize(
    ("old", "new", "options"),
    [
        (SGD, dsquant.SGD, ("--bits", 8)),
        (dsquant.SGD, SGD, ("--optimizer", "torch")),
        (AMSGRAD, partial(dsquant.AdamW, amsgrad=True), ("--bits", 8)),
        (partial(dsquant.AdamW, amsgrad=True), AMSGRAD, ("--optimizer", "torch")),
        (dsquant.Lion, partial(dsquant.Lion, bits=4), ("--bits", 4)),
        (*(partial(dsquant.AdamW, master_bits=24, bits=bits) for bits in (8, 32)), ("--bits", 32)),
    ],
)
def test_one_moment_corrections_and_packed_weights(tmp_path, old, new, options):
    saved, resumed = single_job(old, 1), single_job(new, 2)
    dcp.save(entries_of(saved), checkpoint_id=tmp_path / "old")
    dcp.save(entries := entries_of(resumed), checkpoint_id=tmp_path / "template")
    convert(tmp_path / "old", tmp_path / "new", *options)
    found, wanted = (
        dcp.FileSystemReader(tmp_path / n).read_metadata() for n in ("new", "template")
    )
    assert found.state_dict_metadata.keys() == wanted.state_dict_metadata.keys()
    dcp.load(entries, checkpoint_id=tmp_path / "new")
    set_state_dict(
        *resumed, model_state_dict=entries["model"], optim_state_dict=entries["optimizer"]
    )

    assert_identical(resumed[0][0].weight.parts, saved[0][0].weight.parts)
    assert resumed[1].param_groups[0]["lr"] == 0.01
    actual, expected = (
        {
            key: floats(value).float()
            for key, value in job.state[model[1].weight].items()
            if key not in ("step", "noise_key")
        }
        for model, job in (resumed, saved)
    )
    assert_moments_close(actual, expected, options[1] if options[0] == "--bits" else 8)


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (dsquant.Lion, ("--optimizer", "torch"), "PyTorch has no Lion"),
        (partial(dsquant.AdamW, master_bits=32), ("--optimizer", "torch"), "have no place"),
        (partial(dsquant.AdamW, master_bits=32), ("--wrapper", "fsdp1"), "FSDP1 stores otherwise"),
    ],
)
def test_what_the_new_optimizer_could_not_hold_is_refused(tmp_path, make, options, message):
    dcp.save(entries_of(single_job(make, 1)), checkpoint_id=tmp_path / "old")
    with pytest.raises(DSQuantError, match=message):
        convert(tmp_path / "old", tmp_path / "new", *options)


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-100])


def edit_metadata(folder, change):
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    change(metadata.state_dict_metadata)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


FAULTS = {
    "__0_0.distcp is truncated": lambda old: cut_short(save(old) / "__0_0.distcp"),
    "__0_0.distcp .*Bad CRC": lambda old: flip_a_bit(save(old) / "__0_0.distcp"),
    "__0_0.distcp is missing": lambda old: (save(old) / "__0_0.distcp").unlink(),
    ".metadata is missing": lambda old: (save(old) / ".metadata").unlink(),
    "cannot read .*metadata": lambda old: cut_short(save(old) / ".metadata"),
    ".metadata: it holds a shutil.copy": lambda old: (save(old) / ".metadata").write_bytes(
        pickle.dumps(LeavesAMark(old.parent / "mark"))
    ),
    "param_groups.0.name in .*distcp holds a shutil.copy": lambda old: save(
        old, change=lambda s: s["param_groups"][0].update(name=LeavesAMark(old.parent / "mark"))
    ),
    "state.1.exp_avg in .* has 0 of its 6300": lambda old: edit_metadata(
        save(old), lambda entries: entries["optimizer.state.1.exp_avg"].chunks.clear()
    ),
    r"state.1 in .* lacks \['exp_avg_sq'\]": lambda old: save(
        old, change=lambda s: s["state"][1].pop("exp_avg_sq")
    ),
    r"state.1.exp_avg_sq is \(3,\)": lambda old: save(
        old, change=lambda s: s["state"][1].update(exp_avg_sq=torch.ones(3))
    ),
    "state.1.exp_avg in .* not finite": lambda old: save(
        old, change=lambda s: s["state"][1]["exp_avg"].fill_(torch.inf)
    ),
    "state.1.exp_avg in .* is damaged": lambda old: save(
        old, dsquant.AdamW, lambda s: s["state"][1]["exp_avg"]["scales"].fill_(-1)
    ),
    "state.7.step in .* belongs to no parameter group": lambda old: save(
        old, change=lambda s: s["state"].update({7: {"step": 1}})
    ),
    r"\['vmax'\], which converting would drop": lambda old: save(
        old, change=lambda s: s["state"][1].update(vmax=torch.ones(3))
    ),
    "amsgrad in some groups only": lambda old: save(
        old, change=lambda s: s["param_groups"][0].update(amsgrad=True)
    ),
    "bias_correction=False": lambda old: save(
        old, change=lambda s: s["param_groups"][0].update(bias_correction=False)
    ),
    "not of Adam, AdamW or AdEMAMix": lambda old: save(old, torch.optim.RMSprop),
    "group 0 has momentum=0": lambda old: save(old, torch.optim.SGD),
    "holds no optimizer": lambda old: dcp.save({"weight": torch.ones(3)}, checkpoint_id=old),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_faulty_checkpoint_is_named_and_nothing_is_left(tmp_path, message):
    FAULTS[message](tmp_path / "old")
    with pytest.raises(DSQuantError, match=message):
        convert(tmp_path / "old", tmp_path / "new", "--bits", 4)
    assert list(tmp_path.iterdir()) == [tmp_path / "old"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--optimizer", "torch"), "would drop the third moment"),
        (("--optimizer", "torch", "--bits", 8), "leave out --bits"),
        (("--bits", "4,8,32"), "3 values, and the optimizer 2"),
        (("--world-size", 2), "--world-size does not apply"),
    ],
)
def test_options_that_cannot_be_honoured(tmp_path, options, message):
    with pytest.raises(DSQuantError, match=message):
        convert(save(tmp_path / "old", dsquant.AdEMAMix), tmp_path / "new", *options)


@pytest.mark.parametrize("output", ["old", "old/inside", "file", "link"])
def test_the_output_must_be_new_and_outside_the_input(tmp_path, output):
    (tmp_path / "file").touch()
    (tmp_path / "link").symlink_to(tmp_path / "nowhere")
    with pytest.raises(DSQuantError, match="exists already|inside the input"):
        convert(save(tmp_path / "old"), tmp_path / output)


def test_the_disk_is_checked_before_anything_is_written(tmp_path, monkeypatch, capsys):
    old, usage = save(tmp_path / "old"), shutil.disk_usage(tmp_path)
    convert(old, tmp_path / "deep/new", "--dry-run")
    free = announced_size(capsys) * 0.99
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=free))
    with pytest.raises(DSQuantError, match="converting needs"):
        convert(old, tmp_path / "deep/new")
    assert list(tmp_path.iterdir()) == [old]

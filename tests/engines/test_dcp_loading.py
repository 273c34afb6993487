"""`dcp.load` of optimizer state that has another form than the optimizer's own.

The oracle is `load_state_dict`, given the saved optimizer's state dict whole.
"""

import copy
import warnings
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import format_utils
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import init_device_mesh

import dsquant
from dsquant import DSQuantError, QuantizedState
from dsquant.fsdp.dtensors import local
from tests.engines import fsdp_jobs
from tests.simulated_gpu.ranks import own_device
from tests.support import assert_identical, floats, snapshot, train

pytestmark = [
    pytest.mark.filterwarnings("ignore:torch.distributed is disabled"),
    pytest.mark.torch_versions,
]


def save(model, optimizer, folder, flatten=False):
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    dcp.save(
        {"app": get_optimizer_state_dict(model, optimizer, options=options)}, checkpoint_id=folder
    )


def load(model, optimizer, folder, flatten=False, partially=True):
    """The warnings."""
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    state = {"app": get_optimizer_state_dict(model, optimizer, options=options)}
    with warnings.catch_warnings(record=True, action="always") as seen:
        planner = dcp.DefaultLoadPlanner(allow_partial_load=partially)
        dcp.load(state, checkpoint_id=folder, planner=planner)
        set_optimizer_state_dict(model, optimizer, state["app"], options=options)
    return " ".join(str(each.message) for each in seen if "dsquant" in str(each.message))


def job(make, steps=0, lr=0.01):
    model = torch.nn.Linear(300, 20).bfloat16()
    optimizer = make(model.parameters(), lr=lr)
    with torch.compiler.set_stance("force_eager"):  # torchao's
        train(optimizer, range(steps))
    optimizer.zero_grad()
    return model, optimizer


def torchaos(params, lr):
    import torchao.optim

    return torchao.optim.AdamW8bit(params, lr=lr)


def bitsandbytes_(params, lr):
    import bitsandbytes

    return bitsandbytes.optim.AdamW8bit(params, lr=lr)


def ours(**settings):
    return partial(dsquant.AdamW, **settings)


AMSGRAD = partial(torch.optim.AdamW, amsgrad=True)
LOADS = {
    "torch": (torch.optim.AdamW, ours(), "32-bit optimizer state to 8 bits"),
    "torch, to masters": (torch.optim.AdamW, ours(bits=4, master_bits=24), "to 4 bits"),
    "amsgrad": (AMSGRAD, ours(amsgrad=True), "to 8 bits"),
    "SGD": (partial(torch.optim.SGD, momentum=0.8), dsquant.SGD, "to 8 bits"),
    "8 to 4": (ours(), ours(bits=4), "8-bit optimizer state to 4 bits"),
    "4 to 32": (ours(bits=4), ours(bits=32), "4-bit optimizer state to 32 bits"),
    "no corrections": (ours(), ours(master_bits=32), None),
    "unread corrections": (ours(master_bits=24), ours(), "without their corrections"),
    "shorter corrections": (ours(master_bits=32), ours(master_bits=24), "weights to 24 bits"),
    "longer corrections": (ours(master_bits=24), ours(master_bits=32), None),
    "the same": (ours(), ours(), None),
}


@pytest.mark.filterwarnings("ignore:.*is converting")
@pytest.mark.parametrize(("flatten", "partially"), [(False, True), (True, False)])
@pytest.mark.parametrize("case", LOADS)
def test_it_loads_what_load_state_dict_would(tmp_path, case, flatten, partially):
    old, new, warning = LOADS[case]
    saved, (model, optimizer), (_, oracle) = job(old, 5, 0.3), job(new, 2), job(new)
    save(*saved, tmp_path, flatten)
    warned = load(model, optimizer, tmp_path, flatten, partially)
    assert warning in warned if warning else not warned
    oracle.load_state_dict(saved[1].state_dict())
    assert_identical(optimizer.state_dict()["state"], oracle.state_dict()["state"])
    assert optimizer.param_groups[0]["lr"] == 0.3


def test_torchaos_moments_and_rate_arrive(tmp_path):
    saved, (model, optimizer) = job(torchaos, 5, 0.25), job(ours())
    save(*saved, tmp_path)
    load(model, optimizer, tmp_path, partially=False)
    for key in ("exp_avg", "exp_avg_sq"):
        expected = saved[1].state[saved[0].weight][key].dequantize().float()
        assert (
            floats(optimizer.state[model.weight][key]) - expected
        ).norm() < 0.03 * expected.norm()
    assert optimizer.param_groups[0]["lr"] == 0.25


@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (ours(), dsquant.AdEMAMix, "this optimizer keeps .*exp_avg_slow"),
        (dsquant.AdEMAMix, ours(), "holds .*exp_avg_slow.* in the checkpoint"),
        (torch.optim.AdamW, dsquant.Lion, "holds .*exp_avg_sq.* in the checkpoint"),
        (AMSGRAD, ours(), "holds .*max_exp_avg_sq"),
        (ours(), ours(amsgrad=True), "keeps .*max_exp_avg_sq"),
        (bitsandbytes_, ours(), "State of bitsandbytes'"),
        (ours(), torch.optim.AdamW, "dsquant convert INPUT OUTPUT --optimizer torch"),
    ],
)
def test_what_cannot_arrive_whole_is_refused_before_anything_is_read(
    tmp_path, old, new, message, flatten
):
    save(*job(old, 5), tmp_path, flatten)
    model, optimizer = job(new, 2)
    before = snapshot(optimizer)
    with pytest.raises(DSQuantError, match=message):
        load(model, optimizer, tmp_path, flatten)
    assert_identical(snapshot(optimizer), before)


@pytest.mark.parametrize("old", [torch.optim.AdamW, ours()])
def test_a_parameter_whose_gradients_were_zero_resumes(tmp_path, old):
    saved, (model, optimizer) = job(old), job(ours(), 2)
    for param in saved[0].parameters():
        param.grad = torch.zeros_like(param)
    for _ in range(7):
        saved[1].step()
    save(*saved, tmp_path)
    load(model, optimizer, tmp_path)
    state = optimizer.state[model.weight]
    assert state["step"] == 7
    assert not floats(state["exp_avg_sq"]).any()


def test_state_that_has_nowhere_to_go_is_warned_of(tmp_path):
    dcp.save({"optimizer": job(ours(), 2)[1]}, checkpoint_id=tmp_path)
    with pytest.warns(UserWarning, match="2 parameter.*optimizer.state.0, was not read"):
        dcp.load({"optimizer": job(ours())[1]}, checkpoint_id=tmp_path)


def test_the_planner_can_be_used_again_and_other_failures_are_dcps_own(tmp_path):
    dcp.save({"weight": torch.ones(3)}, checkpoint_id=tmp_path)
    planner, state = dcp.DefaultLoadPlanner(), {"weight": torch.zeros(3)}
    with pytest.raises(dcp.CheckpointException, match="Missing key"):
        dcp.load({"bias": torch.zeros(3)}, checkpoint_id=tmp_path, planner=planner)
    dcp.load(state, checkpoint_id=tmp_path, planner=planner)
    assert_identical(state, {"weight": torch.ones(3)})


def save_sharded(kind, name, bits, folder, flatten):
    model, optimizer = fsdp_jobs.start(kind, name, bits)
    if "fsdp1" in kind:
        fsdp_jobs.train(model, optimizer, range(3))
    else:
        fsdp_jobs.feed(model, optimizer, range(3))
    save(model, optimizer, folder, flatten)
    return everything(model, optimizer)


def everything(model, optimizer):
    if not isinstance(model, torch.distributed.fsdp.FullyShardedDataParallel):
        return fsdp_jobs.gathered(model, optimizer)
    options = StateDictOptions(full_state_dict=True)
    return copy.deepcopy(get_optimizer_state_dict(model, optimizer, options=options)["state"])


def load_sharded(kind, bits, folder, flatten):
    model, optimizer = fsdp_jobs.start(kind, "AdamW", bits)
    load(model, optimizer, folder, flatten, partially=False)
    return everything(model, optimizer)


@pytest.mark.sampled
@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "flatten"),
    [
        ((4, "fsdp2", "torch", 32), (2, "fsdp2", 8), True),
        ((2, "fsdp2", "torch", 32), (4, "tp", 8), False),
        ((4, "tp", "torch", 32), (2, "ddp", 8), False),
        ((4, "tp", "AdamW", 8), (4, "hsdp", 8), True),  # whose blocks were narrowed
        ((2, "fsdp2", "AdamW", 4), (4, "tp", 8), False),
        ((2, "ddp", "AdamW", 8), (4, "fsdp2", 32), False),
        ((2, "fsdp1", "torch", 32), (2, "fsdp1", 8), False),
    ],
    ids=str,
)
def test_the_moments_arrive_under_another_sharding(ranks, tmp_path, old, new, flatten):
    saved = ranks(old[0]).run(save_sharded, *old[1:], str(tmp_path), flatten)[0]
    loaded = ranks(new[0]).run(load_sharded, *new[1:], str(tmp_path), flatten)[-1]
    for name, state in saved.items():
        assert loaded[name]["step"] == 3
        for key in ("exp_avg", "exp_avg_sq"):
            error = (loaded[name][key] - state[key]).norm() / state[key].norm()
            assert error <= (0.06 if new[2] == 8 else 0), (name, key)


def resume_a_head_of_one_row(folder):
    optimizers = []
    for steps in (2, 0):
        head = FullyShardedDataParallel(
            torch.nn.Linear(5000, 1, bias=False), device_id=torch.device("cpu")
        )
        optimizers.append(optimizer := dsquant.AdamW(head.parameters()))
        train(optimizer, range(steps))
        optimizer.zero_grad()
        (save if steps else load)(head, optimizer, folder)
    return [[floats(state["exp_avg"]) for state in each.state.values()] for each in optimizers]


@pytest.mark.slow
def test_under_fsdp1_a_rank_need_not_have_a_row_of_every_tensor(ranks, tmp_path):
    for saved, loaded in ranks(2).run(resume_a_head_of_one_row, tmp_path):
        assert saved[0].any()
        assert_identical(loaded, saved)


def through_a_full_state_dict(kind, old, bits, broadcast):
    model, optimizer = fsdp_jobs.start(kind, *old)
    fsdp_jobs.feed(model, optimizer, range(3))
    options = StateDictOptions(full_state_dict=True, cpu_offload=broadcast)
    saved = get_optimizer_state_dict(model, optimizer, options=options)
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=broadcast)
    with pytest.raises(DSQuantError, match="lacks .*exp_avg_slow"):
        set_optimizer_state_dict(*fsdp_jobs.start(kind, "AdEMAMix"), saved, options=options)

    loaded, oracle = (fsdp_jobs.start(kind, bits=bits) for _ in range(2))
    set_optimizer_state_dict(*loaded, saved, options=options)
    oracle[1].load_state_dict(optimizer.state_dict())
    for each in (loaded, oracle):
        fsdp_jobs.feed(*each, [3])
    assert_identical(fsdp_jobs.gathered(*loaded), fsdp_jobs.gathered(*oracle))


@pytest.mark.slow
@pytest.mark.parametrize("broadcast", [False, True])
@pytest.mark.parametrize(
    ("kind", "old", "bits"),
    [("fsdp2", ["torch"], 8), ("ddp", ["torch"], 4), ("fsdp2", ["AdamW", 8], 32)],
)
@pytest.mark.sampled
def test_a_full_state_dict_of_another_form_reaches_every_rank(ranks, kind, old, bits, broadcast):
    ranks(2).run(through_a_full_state_dict, kind, old, bits, broadcast)


def adopt_on_gpus(folder):
    device = own_device()
    ranks = init_device_mesh(device.type, (dist.get_world_size(),))
    model = torch.nn.Sequential(*(torch.nn.Linear(256, 64, bias=False) for _ in range(16)))
    fully_shard(model.to(device), mesh=ranks)
    plain = torch.optim.AdamW(model.parameters(), foreach=False)
    for param in model.parameters():
        param.grad = param.detach().clone()
    plain.step()
    plain.zero_grad()
    save(model, plain, folder)
    exact = local(plain.state[model[3].weight]["exp_avg"])
    for settings in ({"paged": True}, {}):
        optimizer = dsquant.AdamW(model.parameters(), **settings)
        state = {"app": get_optimizer_state_dict(model, optimizer)}
        torch.accelerator.reset_peak_memory_stats()
        before = torch.accelerator.memory_allocated()
        dcp.load(state, checkpoint_id=folder)
        assert torch.accelerator.max_memory_allocated() - before < 3 * exact.nbytes  # of 32
        set_optimizer_state_dict(model, optimizer, state["app"])
        found = floats(local(optimizer.state[model[3].weight]["exp_avg"])).cpu()
        torch.testing.assert_close(found, floats(QuantizedState.from_float(exact)).cpu())

    options = StateDictOptions(full_state_dict=True, cpu_offload=True)
    saved = get_optimizer_state_dict(model, plain, options=options)
    optimizer = dsquant.AdamW(model.parameters())
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_optimizer_state_dict(model, optimizer, saved, options=options)
    broadcast = floats(local(optimizer.state[model[3].weight]["exp_avg"])).cpu()
    torch.testing.assert_close(broadcast, found)


def test_on_gpus_floats_are_quantized_a_chunk_at_a_time(gpu_ranks, tmp_path):
    gpu_ranks().run(adopt_on_gpus, str(tmp_path))


def test_pytorchs_converter_reads_a_checkpoint_of_ours(tmp_path):
    model, optimizer = job(ours(master_bits=24), 2)
    save(model, optimizer, tmp_path / "dcp")
    format_utils.dcp_to_torch_save(tmp_path / "dcp", tmp_path / "whole.pt")
    whole = torch.load(tmp_path / "whole.pt")["app"]
    assert_identical(whole["state"], get_optimizer_state_dict(model, optimizer)["state"])

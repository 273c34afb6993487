"""Training and checkpoints under FSDP2, HSDP, tensor parallelism, FSDP1 and DDP."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed import fsdp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import dsquant
from dsquant import DSQuantError, QuantizedState
from dsquant.fsdp.dtensors import local
from tests.engines.fsdp_jobs import feed, gathered, mesh, start, train, whole
from tests.support import assert_identical, exhaustive

pytestmark = [pytest.mark.slow, pytest.mark.torch_versions]

VARIANTS = [
    ("AdamW", 8, torch.float32),
    ("Adam", 4, torch.float16),
    ("AdEMAMix", 4, torch.bfloat16),
    ("Lion", 8, torch.bfloat16, {"master_bits": 24}),
]


def fed(kind, *variant):
    model, optimizer = start(kind, *variant)
    feed(model, optimizer, range(4))
    return gathered(model, optimizer)


@pytest.mark.parametrize("variant", [*VARIANTS[:3:2], *map(exhaustive, VARIANTS[1::2])])
def test_fsdp2_is_bit_identical_at_every_world_size(ranks, variant):
    (expected,) = ranks(1).run(fed, "fsdp2", *variant)
    for count, kind in [(2, "fsdp2"), (3, "fsdp2"), (4, "fsdp2"), (4, "hsdp")]:
        for result in ranks(count).run(fed, kind, *variant):
            assert_identical(result, expected)
    (unsharded,) = ranks(1).run(fed, "plain", *variant)
    del unsharded["vector"], expected["vector"]  # which only FSDP2 leaves in float32
    assert_identical(unsharded, expected)


def against_torch(kind):
    moved, report = [], None
    for name, bits in (("torch", 32), ("AdamW", 32), ("AdamW", 8), ("AdEMAMix", 4)):
        model, optimizer = start(kind, name, bits)
        before = torch.cat([local(param.detach()).flatten() for param in model.parameters()])
        train(model, optimizer, range(5), kind)
        weights = torch.cat([local(param.detach()).flatten() for param in model.parameters()])
        moved.append(weights - before)
        report = dsquant.memory_report(optimizer)
    return (
        [((ours - moved[0]).norm() / moved[0].norm()).item() for ours in moved[1:]],
        report,
        weights,
    )


WRAPPERS = [(2, "ddp", "")]
WRAPPERS += [(4, kind, option) for kind in ("hsdp", "tp") for option in ("", "mixed")]
WRAPPERS += [
    (3, kind, option)
    for kind in ("fsdp2", "fsdp1", "fsdp1 orig")
    for option in ("", "mixed", "offload")
]


@pytest.mark.parametrize(("count", "kind", "option"), WRAPPERS)
@pytest.mark.sampled
def test_every_wrapper_trains_as_torch_does_with_quantized_state(ranks, count, kind, option):
    results = ranks(count).run(against_torch, f"{kind} {option}".strip())
    for (at_32, at_8, at_4), report, _ in results:
        assert at_32 < (0.03 if option == "mixed" else 1e-3)
        assert 0 < at_8 < 0.1
        assert at_8 < at_4 < 0.5
        assert report.state < 0.45 * report.float32_state
    if kind in ("ddp", "hsdp"):  # replicas
        assert torch.equal(results[0][2], results[count // 2][2])


def precisions(kind):
    model, optimizer = start(kind)
    train(model, optimizer, range(1))
    return {
        name.replace("_fsdp_wrapped_module.", ""): (
            param.numel(),
            type(local(optimizer.state[param]["exp_avg"])),
        )
        for name, param in model.named_parameters()
        if optimizer.state.get(param)
    }


@pytest.mark.parametrize("kind", ["fsdp2", "fsdp1 orig", "fsdp1"])
def test_precision_follows_the_whole_parameter_not_the_shard(ranks, kind):
    for shards in ranks(4).run(precisions, kind):
        for name, (_, moment) in shards.items():
            plain = name.endswith("bias") or (name, kind) == ("vector", "fsdp2")
            assert moment is (torch.Tensor if plain else QuantizedState), name


def gathers_codes(kind, bits):
    model, optimizer = start(kind, bits=bits)
    feed(model, optimizer, range(1))
    saved = optimizer.state_dict()["state"]
    for index, param in enumerate(model.parameters()):
        if param.dim() > 1:
            state = optimizer.state[param]["exp_avg_sq"].full_tensor()
            assert isinstance(state, QuantizedState), (param.shape, type(state))
            assert state.shape == param.shape
            assert torch.equal(state.codes, saved[index]["exp_avg_sq"]["codes"].full_tensor())
            assert torch.equal(state.scales, saved[index]["exp_avg_sq"]["scales"].full_tensor())


@pytest.mark.parametrize("kind", ["fsdp2", "hsdp", "tp"])
@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.sampled
def test_full_tensor_gathers_codes(ranks, kind, bits):
    ranks(4).run(gathers_codes, kind, bits)


def cut_columns():
    param = torch.nn.Parameter(distribute_tensor(torch.zeros(200, 40), mesh(2), [Shard(1)]))
    with pytest.raises(DSQuantError, match=r"\(200, 40\) is cut into 2 along dimension 1.*bits=32"):
        dsquant.AdamW([param])
    param.grad = torch.ones_like(param)
    dsquant.AdamW([param], lr=1, bits=32).step()
    torch.testing.assert_close(param.full_tensor(), -torch.ones(200, 40))


def test_columns_that_no_block_fits_are_refused_at_set_up(ranks):
    ranks(2).run(cut_columns)


def with_and_without_release(kind):
    runs = []
    for release in (True, False):
        model, optimizer = start(kind, options={"gradient_release": release})
        train(model, optimizer, range(3), kind)
        runs.append(gathered(model, optimizer))
    assert_identical(*runs)

    model, optimizer = start(kind, options={"gradient_release": True})
    model(torch.ones(4, 101)).backward()
    assert len(optimizer.state) == 9
    assert dsquant.memory_report(optimizer).gradients == 0
    with pytest.raises(DSQuantError, match="clipping by the global norm"):
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    with pytest.raises(DSQuantError, match="second backward pass"):
        model(torch.ones(4, 101)).backward()


@pytest.mark.parametrize(
    "kind", ["fsdp2", exhaustive("hsdp mixed"), exhaustive("fsdp2 offload"), "tp"]
)
def test_gradient_release_under_fsdp2_changes_no_bit(ranks, kind):
    ranks(4).run(with_and_without_release, kind)


def refuses_release():
    for kind in ("ddp", "fsdp1", "fsdp1 orig"):
        with pytest.raises(DSQuantError, match="in one process and under FSDP2"):
            start(kind, options={"gradient_release": True})


def test_gradient_release_is_refused_where_hooks_run_before_the_reduction(ranks):
    ranks(2).run(refuses_release)


def offloaded_from_another_device():
    model, optimizer = start("fsdp2 offload")
    train(model, optimizer, range(1))
    expected, optimizer = gathered(model, optimizer), None
    model, optimizer = start("fsdp2 offload")
    model(torch.randn(4, 101, generator=torch.manual_seed(dist.get_rank()))).backward()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mesh(2), "_device_type", "meta")  # as a GPU's mesh is to offloaded shards
        assert model.experts.device_mesh.device_type == "meta"
        optimizer.step()
        optimizer.load_state_dict(optimizer.state_dict())
    assert_identical(gathered(model, optimizer), expected)


def test_state_stays_with_an_offloaded_shard(ranks):
    ranks(2).run(offloaded_from_another_device)


# Checkpoints


def dcp_state(model, optimizer, **options):
    states = get_state_dict(model, optimizer, options=StateDictOptions(**options))
    return dict(zip(("model", "optimizer"), states, strict=True))


def set_state(model, optimizer, state, **options):
    states = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
    set_state_dict(model, optimizer, **states, options=StateDictOptions(**options))


def dcp_load(model, optimizer, folder, **options):
    state = dcp_state(model, optimizer, **options)
    dcp.load(state, checkpoint_id=folder)
    set_state(model, optimizer, state, **options)


def through_dcp(old, new, folder, **options):
    dcp.save(dcp_state(*old, **options), checkpoint_id=folder)
    dcp_load(*new, folder, **options)


def through_flat_dcp(old, new, folder):
    through_dcp(old, new, folder, flatten_optimizer_state_dict=True)


def through_async_dcp(old, new, folder):
    dcp.async_save(dcp_state(*old), checkpoint_id=folder).result()
    dcp_load(*new, folder)


def via_file(state, folder):
    torch.serialization.add_safe_globals([_StridedShard])  # which torch 2.11 leaves out
    torch.save(state, f"{folder}/{dist.get_rank()}.pt")
    return torch.load(f"{folder}/{dist.get_rank()}.pt", weights_only=True)


def through_full_dict(old, new, folder):
    set_state(*new, via_file(dcp_state(*old, full_state_dict=True), folder), full_state_dict=True)


def copy_weights(old, new):
    for param, saved in zip(new[0].parameters(), old[0].parameters(), strict=True):
        local(param.data).copy_(local(saved.data))


def through_rank_0(old, new, folder):
    copy_weights(old, new)
    state = via_file(dcp_state(*old, full_state_dict=True), folder)["optimizer"]
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_optimizer_state_dict(*new, state if dist.get_rank() == 0 else {}, options=options)


def through_each_ranks_file(old, new, folder):
    copy_weights(old, new)
    new[1].load_state_dict(via_file(old[1].state_dict(), folder))


def through_fsdp1s_own_dicts(old, new, folder):
    wrapper = fsdp.FullyShardedDataParallel
    copy_weights(old, new)
    # On a CPU, its offload returns views of a buffer that it then reuses, for any optimizer.
    config = fsdp.FullOptimStateDictConfig(offload_to_cpu=False)
    with wrapper.state_dict_type(old[0], fsdp.StateDictType.FULL_STATE_DICT, None, config):
        state = wrapper.optim_state_dict(*old)
    assert state["state"]["experts"]["exp_avg_slow"].shape == (5, 9, 301)
    new[1].load_state_dict(wrapper.optim_state_dict_to_load(*new, via_file(state, folder)))


def resumes(kind, route, folder, variant=("AdEMAMix", 4)):
    old, new = start(kind, *variant), start(kind, *variant)
    train(*old, range(3), kind)
    route(old, new, folder)
    assert_identical(gathered(*new), gathered(*old))
    train(*old, range(3, 6), kind)
    train(*new, range(3, 6), kind)
    assert_identical(gathered(*new), gathered(*old))


COMMON = [
    through_dcp,
    through_async_dcp,
    through_full_dict,
    through_rank_0,
    through_each_ranks_file,
]
ROUTES = [
    (4, kind, route) for kind in ("fsdp2", "hsdp", "tp") for route in [*COMMON, through_flat_dcp]
]
ROUTES += [(2, "ddp", route) for route in COMMON]
# Without a mesh FSDP1 makes ShardedTensors, which async_save refuses, whatever the optimizer.
ROUTES += [(3, kind, through_dcp) for kind in ("fsdp1", "fsdp1 orig")]
ROUTES += [
    (3, kind, route)
    for kind in ("fsdp1 mesh", "fsdp1 orig mesh")
    for route in [*COMMON, through_fsdp1s_own_dicts]
]


@pytest.mark.parametrize(("count", "kind", "route"), ROUTES)
@pytest.mark.sampled
def test_every_route_resumes_bit_for_bit(ranks, tmp_path, count, kind, route):
    ranks(count).run(resumes, kind, route, str(tmp_path))


@pytest.mark.parametrize(
    ("count", "kind", "route"),
    [
        (4, "fsdp2", through_flat_dcp),
        exhaustive(4, "hsdp", through_rank_0),
        exhaustive(4, "tp", through_async_dcp),
        exhaustive(3, "fsdp1", through_dcp),
        (3, "fsdp1 orig mesh", through_full_dict),
    ],
)
def test_master_corrections_resume_bit_for_bit(ranks, tmp_path, count, kind, route):
    variant = ("SGD", 8, torch.bfloat16, {"master_bits": 32 if count == 4 else 24})
    ranks(count).run(resumes, kind, route, str(tmp_path), variant)


@pytest.mark.parametrize(
    ("count", "kind", "route"), [(4, "tp", through_flat_dcp), (3, "fsdp1", through_dcp)]
)
def test_amsgrad_resumes_bit_for_bit(ranks, tmp_path, count, kind, route):
    variant = ("AdamW", 8, torch.float32, {"amsgrad": True})
    ranks(count).run(resumes, kind, route, str(tmp_path), variant)


def float32_weights():
    model, optimizer = start("fsdp2", "AdamW", 8, torch.bfloat16, {"master_bits": 32})
    original = start("fsdp2")[0].state_dict()
    optimizer.load_fp32_state_dict(model, original)
    exported = optimizer.fp32_state_dict(model)
    assert_identical(*({key: whole(t) for key, t in s.items()} for s in (exported, original)))


def test_float32_weights_go_in_and_out_of_shards(ranks):
    ranks(4).run(float32_weights)


def save_and_continue(kind, variant, folder):
    model, optimizer = start(kind, *variant)
    feed(model, optimizer, range(3))
    dcp.save(dcp_state(model, optimizer), checkpoint_id=folder)
    feed(model, optimizer, range(3, 6))
    return gathered(model, optimizer), dsquant.memory_report(optimizer)


def load_and_continue(kind, variant, folder):
    model, optimizer = start(kind, *variant)
    dcp_load(model, optimizer, folder)
    feed(model, optimizer, range(3, 6))
    return gathered(model, optimizer)


@pytest.mark.parametrize("variant", [exhaustive(VARIANTS[0]), exhaustive(VARIANTS[2]), VARIANTS[3]])
def test_fsdp2_resumes_bit_for_bit_at_other_world_sizes_from_compact_files(
    ranks, tmp_path, variant
):
    results = ranks(3).run(save_and_continue, "fsdp2", variant, str(tmp_path))
    for count, kind in [(1, "fsdp2"), (2, "fsdp2"), (4, "fsdp2"), (4, "hsdp")]:
        resumed = ranks(count).run(load_and_continue, kind, variant, str(tmp_path))
        assert_identical(resumed[-1], results[0][0])
    entries = dcp.FileSystemReader(tmp_path).read_metadata().state_dict_metadata
    stored = sum(
        entry.size.numel() * entry.properties.dtype.itemsize
        for key, entry in entries.items()
        if (".exp_avg" in key or "correction" in key) and hasattr(entry, "size")
    )
    assert stored == sum(report.state for _, report in results)


def consolidated(kind, bits, folder, save):
    model, optimizer = start(kind, "AdEMAMix", bits)
    if save:
        train(model, optimizer, range(3))
        dcp.save(dcp_state(model, optimizer), checkpoint_id=folder)
    else:
        dcp_load(model, optimizer, folder)
    assert dsquant.memory_report(optimizer).bytes_per_parameter < 3.4
    return copy.deepcopy(dcp_state(model, optimizer, full_state_dict=True))


@pytest.mark.parametrize("kind", ["fsdp1", "fsdp1 orig"])
@pytest.mark.parametrize(("bits", "half_a_level"), [(8, 4 / 247), (4, 2 / 11)])
@pytest.mark.sampled
def test_fsdp1_resumes_within_one_step_at_another_world_size(
    ranks, tmp_path, kind, bits, half_a_level
):
    saved = ranks(3).run(consolidated, kind, bits, str(tmp_path), True)[0]
    loaded = ranks(2).run(consolidated, kind, bits, str(tmp_path), False)[0]
    assert_identical(loaded["model"], saved["model"])
    states = saved["optimizer"]["state"]
    for name, state in states.items():
        twin = loaded["optimizer"]["state"][name]
        assert twin["step"] == state["step"] == 3
        for key in ("exp_avg", "exp_avg_slow", "exp_avg_sq"):
            # A block may span neighbouring parameters, so any of them may set its scale.
            level = half_a_level * max(other[key].abs().max() for other in states.values())
            slack = state[key] if key == "exp_avg_sq" else 0
            assert (
                (twin[key] - state[key]).abs()
                <= (slack + 1e-5 * level if key == "exp_avg_sq" else level)
            ).all(), (name, key)
            assert (
                name.endswith("bias") or (twin[key] - state[key]).norm() < 0.3 * state[key].norm()
            )


def load_what_does_not_fit(folder):
    model, optimizer = start("fsdp2")
    feed(model, optimizer, range(1))
    state = dcp_state(model, optimizer)
    state["optimizer"]["state"]["experts"]["exp_avg"]["version"] = 3
    dcp.save(state, checkpoint_id=folder)
    with pytest.raises(DSQuantError, match="'experts' has format version 3.*load one again"):
        dcp_load(*start("fsdp2"), folder)
    with pytest.raises(DSQuantError, match="'?experts.* has format version 3"):
        dcp_load(*start("fsdp2", bits=4), folder)
    with pytest.raises(DSQuantError, match="this optimizer keeps .*exp_avg_slow"):
        dcp_load(*start("fsdp2", "AdEMAMix"), folder)
    with pytest.raises(DSQuantError, match="is another shard"):
        start("hsdp")[1].load_state_dict(optimizer.state_dict())

    files = [None] * 2
    dist.all_gather_object(files, via_file(optimizer.state_dict(), folder) and dist.get_rank())
    other = torch.load(f"{folder}/{1 - dist.get_rank()}.pt", weights_only=True)
    with pytest.raises(DSQuantError, match="is another shard"):
        optimizer.load_state_dict(other)


def test_a_checkpoint_that_does_not_fit_is_named_on_every_rank(ranks, tmp_path):
    ranks(2).run(load_what_does_not_fit, str(tmp_path))


def from_torchao():
    import torchao.optim

    model = fsdp.fully_shard(torch.nn.Linear(256, 64, bias=False), mesh=mesh(2))
    peer = torchao.optim.AdamW8bit(model.parameters())
    with torch.compiler.set_stance("force_eager"):
        feed(model, peer, range(2))
    optimizer = dsquant.AdamW(model.parameters(), bits=32)
    optimizer.load_state_dict(peer.state_dict())
    theirs, ours = (local(o.state[model.weight]["exp_avg"]) for o in (peer, optimizer))
    assert torch.equal(ours, theirs.dequantize())


def test_torchaos_sharded_state_loads(ranks):
    ranks(2).run(from_torchao)

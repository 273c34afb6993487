"""Users' own scripts under FSDP2, FSDP1 and DDP, with the weights on GPUs."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed import fsdp
from torch.distributed.checkpoint import state_dict as sharded
from torch.distributed.tensor import DTensor, init_device_mesh
from torch.utils._pytree import tree_map_only

import dsquant
from dsquant import QuantizedWeight
from dsquant.kernels import paging
from tests.engines import fsdp_weight_jobs as packed
from tests.simulated_gpu.ranks import own_device
from tests.support import assert_identical, floats


def shard(model, blocks, offload=False):
    """The model is on the host, and the mesh is left to FSDP2."""
    policy = fsdp.CPUOffloadPolicy() if offload else fsdp.OffloadPolicy()
    for module in (*blocks, model):
        fsdp.fully_shard(module, offload_policy=policy)
    return model


def with_adapters(format="int4", seed=1):
    import peft

    settings = peft.LoraConfig(r=4, target_modules=["block.0", "gate"])
    return peft.inject_adapter_in_model(settings, packed.build(format, seed))


def lora_losses(model):
    trainable = [param for param in model.parameters() if param.requires_grad]
    assert len(trainable) == 4
    optimizer, losses = dsquant.AdamW(trainable, lr=1e-2), []
    tokens = packed.tokens().to(own_device())
    for _ in range(3):
        losses.append(nn.functional.cross_entropy(model(tokens), tokens.roll(1)))
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    return [loss.item() for loss in losses]


def trains_adapters_as_unsharded(format, offload):
    expected = lora_losses(with_adapters(format).to(own_device()))
    assert expected[-1] < expected[0]
    model = with_adapters(format)
    shard(model, (model.block, model.gate), offload)
    weight = model.block[2].weight.to_local()
    assert isinstance(weight, QuantizedWeight)
    assert weight.is_pinned() if offload else weight.device == own_device()
    replicated = nn.parallel.DistributedDataParallel(with_adapters(format).to(own_device()))
    for wrapped in (model, replicated):
        torch.testing.assert_close(lora_losses(wrapped), expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize(("format", "offload"), [("int4", False), ("int4", True), ("nvfp4", False)])
def test_lora_over_weights_that_the_wrapper_moves(gpu_ranks, format, offload):
    gpu_ranks().run(trains_adapters_as_unsharded, format, offload)


def join(host_too):
    """`async_save` and offloaded DTensors need a backend for the host as well."""
    device = own_device()
    torch.accelerator.set_device_index(device.index)
    backend = dist.get_default_backend_for_device(device)
    dist.init_process_group(f"cpu:gloo,{device.type}:{backend}" if host_too else backend)


def start(wrapper, seed=0, dtype=torch.float32, **options):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(192, 101), nn.Tanh(), nn.Linear(101, 192)).to(dtype)
    if wrapper == "fsdp1":
        model = fsdp.FullyShardedDataParallel(model, device_id=own_device(), use_orig_params=True)
    elif wrapper == "ddp":  # the option keeps the buckets, and so the order of the sums, fixed
        model.to(own_device())
        model = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    elif wrapper == "alone":
        model.to(own_device())
    elif wrapper == "hsdp":  # whose hooks run on a third stream, that of the all-reduce
        shape, names = (dist.get_world_size(), 1), ("replicate", "shard")
        mesh = init_device_mesh(own_device().type, shape, mesh_dim_names=names)
        for module in (model[0], model):
            fsdp.fully_shard(module, mesh=mesh)
    else:
        shard(model, [model[0]], offload=wrapper == "offload")
    return model, dsquant.AdamW(model.parameters(), lr=0.01, **options)


def train(model, optimizer, steps):
    for step in steps:
        generator = torch.Generator().manual_seed(step * 8 + dist.get_rank())
        inputs = torch.randn(4, 192, generator=generator)
        model(inputs.to(own_device(), next(model.parameters()).dtype)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def shards(model, optimizer):
    """This rank's weights and decoded state, on the host."""

    def on_host(tensor):
        return floats(tensor.to_local() if isinstance(tensor, DTensor) else tensor).cpu().clone()

    held = [(param.detach(), optimizer.state.get(param)) for param in model.parameters()]
    return tree_map_only(torch.Tensor, on_host, held)


def resumes_exactly(folder, wrapper, way, options):
    join(host_too=way == "async" or wrapper == "offload")
    first, second = start(wrapper, **options), start(wrapper, seed=1, **options)
    train(*first, range(2))
    whole = way in ("full", "broadcast")
    how = sharded.StateDictOptions(full_state_dict=whole, cpu_offload=way == "broadcast")
    state = dict(zip("mo", sharded.get_state_dict(*first, options=how), strict=True))
    if way == "async":
        saving = dcp.async_save(state, checkpoint_id=folder)
    elif way == "sharded":
        dcp.save(state, checkpoint_id=folder)
    else:
        state = copy.deepcopy(state)
    train(*first, range(2, 4))  # which must not reach what is being saved
    if way == "async":
        saving.result()
    if not whole:
        state = dict(zip("mo", sharded.get_state_dict(*second), strict=True))
        dcp.load(state, checkpoint_id=folder)
    how = sharded.StateDictOptions(full_state_dict=whole, broadcast_from_rank0=way == "broadcast")
    sharded.set_model_state_dict(second[0], state["m"], options=how)
    sharded.set_optimizer_state_dict(*second, state["o"], options=how)
    assert dsquant.memory_report(second[1]).codes > 0
    train(*second, range(2, 4))
    assert_identical(shards(*second), shards(*first))


MASTER = {"dtype": torch.bfloat16, "master_bits": 32}  # int16 corrections, a dtype that NCCL lacks
PAGED = {"paged": True, "bits": 4}


@pytest.mark.parametrize(
    ("wrapper", "way", "options"),
    [
        ("fsdp2", "async", MASTER),
        ("fsdp2", "full", MASTER),
        ("fsdp2", "broadcast", MASTER),
        ("fsdp2", "sharded", PAGED),
        ("fsdp2", "async", PAGED),
        ("fsdp2", "full", PAGED),
        ("fsdp2", "broadcast", PAGED),
        ("offload", "async", {}),
        ("offload", "broadcast", {}),
        ("ddp", "async", PAGED),
        ("ddp", "broadcast", MASTER),
        ("fsdp1", "sharded", PAGED),
        ("fsdp1", "sharded", MASTER),
        ("fsdp1", "full", {}),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else value,
)
@pytest.mark.sampled
def test_checkpoints_resume_exactly(gpu_ranks, tmp_path, wrapper, way, options):
    gpu_ranks().run_script(resumes_exactly, tmp_path, wrapper, way, options)


def trains_as_without(wrapper, options):
    plain, other = start(wrapper), start(wrapper, **options)
    with mock.patch.object(paging, "BUCKET_BYTES", 2**14):  # so that both lanes are used, and again
        for job in (plain, other):
            train(*job, range(3))
    assert_identical(shards(*other), shards(*plain))


@pytest.mark.parametrize(
    ("wrapper", "names"),
    [
        ("alone", "paged"),
        ("alone", "gradient_release"),
        ("alone", "paged gradient_release"),
        ("fsdp2", "paged"),
        ("fsdp2", "gradient_release"),
        ("fsdp2", "paged gradient_release"),
        ("hsdp", "gradient_release"),
        ("offload", "gradient_release"),
        ("fsdp1", "paged"),
    ],
)
@pytest.mark.sampled
def test_paging_and_gradient_release_change_no_bit(gpu_ranks, wrapper, names):
    pool = gpu_ranks(1) if wrapper == "alone" else gpu_ranks()
    pool.run(trains_as_without, wrapper, dict.fromkeys(names.split(), True))


def gradients_left_by_two_roots():
    """FSDP2 reduces the first layer's gradients after the callback that the second's asked for."""
    model = nn.Sequential(nn.Linear(192, 101), nn.Linear(101, 192))
    for layer in model:
        fsdp.fully_shard(layer)
    optimizer = dsquant.AdamW(model.parameters(), gradient_release=True)
    model(torch.ones(4, 192, device=own_device())).square().mean().backward()
    return dsquant.memory_report(optimizer).gradients


def test_no_gradient_outlives_the_backward_pass(gpu_ranks):
    assert set(gpu_ranks().run(gradients_left_by_two_roots)) == {0}


def packed_checkpoints_load(folder, offload):
    join(host_too=True)

    def build(seed):
        model = packed.build(seed=seed)
        return shard(model, (model.block, model.gate), offload)

    source, tokens = build(1), packed.tokens().to(own_device())
    dcp.async_save(sharded.get_model_state_dict(source), checkpoint_id=folder).result()
    state = sharded.get_model_state_dict(loaded := build(2))
    dcp.load(state, checkpoint_id=folder)
    sharded.set_model_state_dict(loaded, state)
    full = sharded.StateDictOptions(full_state_dict=True)
    state = sharded.get_model_state_dict(source, options=full)
    sharded.set_model_state_dict(gathered := build(3), state, options=full)
    expected = packed.build().to(own_device())(tokens)
    assert_identical([loaded(tokens), gathered(tokens)], [expected] * 2)


@pytest.mark.parametrize("offload", [False, True])
def test_packed_weights_go_through_checkpoints_unchanged(gpu_ranks, tmp_path, offload):
    gpu_ranks().run_script(packed_checkpoints_load, tmp_path, offload)


def fp_quant_losses(sharding, keeps_masters):
    torch.manual_seed(1)
    model = nn.Sequential(nn.Linear(64, 128), nn.Tanh(), nn.Linear(128, 64))
    settings = dsquant.FPQuantConfig(forward_dtype="nvfp4", store_master_weights=keeps_masters)
    inputs, losses = torch.randn(16, 64), []
    dsquant.to_fp_quant(model, settings, calibration=[inputs])
    trainable = [param.requires_grad for param in model.parameters()]
    if sharding:
        shard(model, [model[0]], offload=sharding == "offload")
    else:
        model.to(own_device())
    assert [param.requires_grad for param in model.parameters()] == trainable
    optimizer = dsquant.AdamW(model.parameters(), lr=0.01)
    for _ in range(3):
        losses.append(model(inputs.to(own_device())).square().mean())
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    return [loss.item() for loss in losses]


@pytest.mark.parametrize("keeps_masters", [False, True])
def test_fp_quant_layers_train_as_unsharded(gpu_ranks, keeps_masters):
    expected = gpu_ranks().run(fp_quant_losses, None, keeps_masters)
    assert expected[0][-1] < expected[0][0]
    for sharding in ("fsdp2", "offload"):
        actual = gpu_ranks().run(fp_quant_losses, sharding, keeps_masters)
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=0)

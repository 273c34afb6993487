"""Quantized weights under FSDP2, DDP and the plain collectives. This runs inside the ranks."""

import itertools
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed import fsdp
from torch.distributed.checkpoint import state_dict as sharded
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

import dsquant
from dsquant import QuantizedWeight
from tests.engines.fsdp_jobs import mesh
from tests.support import assert_identical


class Awkward(nn.Module):
    """No layer's rows divide by three, and the third of three ranks gets none of `gate`."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(37, 64), nn.Linear(64, 37, bias=False)
        self.block = nn.Sequential(nn.Linear(64, 128), nn.Tanh(), nn.Linear(128, 64))
        self.gate = nn.Linear(64, 2)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        hidden = self.block(self.embedding(tokens))
        return self.head(hidden * self.gate(hidden).sum(-1, keepdim=True)).float()


def build(format="int4", seed=1):
    torch.manual_seed(seed)
    return dsquant.quantize_weights(Awkward(), format, include="*")


def shard(model, kind=""):
    ranks = dist.get_world_size()
    options = {"mesh": mesh(ranks, 1)["inner"] if "alone" in kind else mesh(ranks)}
    if "hsdp" in kind:
        options["mesh"] = mesh(1, ranks)
    if "mixed" in kind:
        options["mp_policy"] = fsdp.MixedPrecisionPolicy(torch.bfloat16)
    if "offload" in kind:
        options["offload_policy"] = fsdp.CPUOffloadPolicy(pin_memory=False)
    for module in (model.block, model.gate, model):
        fsdp.fully_shard(module, **options)
    return model


def tokens(count=12):
    return torch.randint(37, (count,), generator=torch.Generator().manual_seed(count))


def stored(state):
    """Packed bytes in place of each quantized weight, gathered."""
    whole = {k: v.full_tensor() if isinstance(v, DTensor) else v for k, v in state.items()}
    return {k: v.to_flat(torch.uint8) if "bias" not in k else v for k, v in whole.items()}


def same_outputs_and_gradients(format, kind):
    whole, model = build(format), shard(build(format), kind)
    assert_identical(stored(model.state_dict()), stored(whole.state_dict()))
    if "mixed" in kind:
        whole.bfloat16()
    for count in (12, 3, 12):
        results = []
        for each in (whole, model):
            each.zero_grad()
            (logits := each(tokens(count))).square().mean().backward()
            results.append(logits)
        assert torch.equal(*results)
        expected, actual = (each.block[0].bias.grad for each in (whole, model))
        torch.testing.assert_close(actual.full_tensor().to(expected.dtype), expected)
    assert isinstance(model.block[0].weight.to_local(), QuantizedWeight)


def gathered_bytes(quantized):
    layer = nn.Linear(256, 96, bias=False).bfloat16().requires_grad_(False)
    model = fsdp.fully_shard(
        dsquant.quantize_weights(layer) if quantized else layer, mesh=mesh(dist.get_world_size())
    )
    with torch.profiler.profile(record_shapes=True) as profile:
        model(torch.ones(1, 256, dtype=torch.bfloat16))
    (event,) = (event for event in profile.events() if event.name == "c10d::_allgather_base_")
    return event.input_shapes[0][0] * (1 if quantized else 2)


def save(folder, format, asynchronous):
    state = sharded.get_model_state_dict(shard(build(format)))
    if asynchronous:
        dcp.async_save(state, checkpoint_id=folder).result()
    else:
        dcp.save(state, checkpoint_id=folder)


def load(folder, format):
    """Into a model that was never whole."""
    with torch.device("meta"):
        model = build(format)
    shard(model).to_empty(device="cpu")
    state = sharded.get_model_state_dict(model)
    dcp.load(state, checkpoint_id=folder)
    sharded.set_model_state_dict(model, state)
    assert_identical(stored(model.state_dict()), stored(build(format).state_dict()))
    assert torch.equal(model(tokens()), build(format)(tokens()))


def full_state_dicts(format):
    options = sharded.StateDictOptions(full_state_dict=True)
    state = sharded.get_model_state_dict(shard(build(format)), options=options)
    assert_identical(stored(state), stored(build(format).state_dict()))
    torch.manual_seed(1)
    for given, device in itertools.product((state, Awkward().state_dict()), ("cpu", "meta")):
        with torch.device(device):
            model = build(format, seed=2)
        sharded.set_model_state_dict(shard(model), dict(given), options=options)
        assert isinstance(model.gate.weight.to_local(), QuantizedWeight)
        assert torch.equal(model(tokens()), build(format)(tokens()))


def broadcast_full_state_dict(quantized):
    torch.manual_seed(1)
    state = (build() if quantized else Awkward()).state_dict() if dist.get_rank() == 0 else {}
    model = shard(build(seed=2))
    options = sharded.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        sharded.set_model_state_dict(model, state, options=options)
    torch.testing.assert_close(model(tokens()), build()(tokens()), rtol=0, atol=1e-4 * quantized)
    return any("rounds them a second time" in str(warning.message) for warning in caught)


def lora_losses(wrapper):
    import peft

    model = build()
    peft.inject_adapter_in_model(peft.LoraConfig(r=4, target_modules=["block.0", "gate"]), model)
    if wrapper == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    elif wrapper == "fsdp2":
        shard(model)
    trainable = [param for param in model.parameters() if param.requires_grad]
    optimizer, losses = torch.optim.AdamW(trainable, lr=1e-2), []
    for _ in range(4):
        loss = nn.functional.cross_entropy(model(tokens()), tokens().roll(1))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def refusal(group_dim, shard_dim):
    model = dsquant.quantize_weights(nn.Linear(192, 128, bias=False), group_dim=group_dim)
    with pytest.raises(dsquant.DSQuantError) as caught:
        fsdp.fully_shard(model, mesh=mesh(3), shard_placement_fn=lambda _: Shard(shard_dim))
    return str(caught.value)


def fsdp1_warns():
    with pytest.warns(RuntimeWarning, match="use FSDP2"):
        fsdp.FullyShardedDataParallel(build().requires_grad_(False), device_id=torch.device("cpu"))


def collectives(format):
    ranks, rank = dist.get_world_size(), dist.get_rank()
    whole = QuantizedWeight.from_float(torch.randn(3 * ranks, 128), format)
    shards = whole.chunk(ranks)
    joined, *listed = (
        QuantizedWeight.from_float(torch.zeros_like(each), format) for each in (whole, *shards)
    )
    dist.all_gather_into_tensor(joined, shards[rank])
    dist.all_gather(listed, shards[rank])
    received = distribute_tensor(whole, mesh(ranks), [Shard(0)]).to_local()
    assert_identical(
        [weight.parts for weight in (joined, torch.cat(listed), received)],
        [weight.parts for weight in (whole, whole, shards[rank])],
    )
    floats, *pieces = (torch.empty_like(each) for each in (whole, *shards))
    dist.all_gather_into_tensor(floats, shards[rank])
    dist.all_gather(pieces, shards[rank])
    own = torch.empty_like(shards[rank])
    dist.scatter(own, list(shards) if rank == 0 else None)
    assert_identical(
        [floats, torch.cat(pieces), own],
        [each.dequantize() for each in (whole, whole, shards[rank])],
    )

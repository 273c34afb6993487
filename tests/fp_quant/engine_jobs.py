"""FP-Quant's layers under both engines. This runs inside the ranks."""

import copy

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import dsquant
from tests.engines import zero_weight_jobs as zero
from tests.hf import support
from tests.support import assert_identical

STEPS = range(3)


def converted(fields, dtype=torch.float32, lora=False, scale=1.0):
    """The head has 131 rows, which two ranks do not share evenly."""
    model = zero.Network().to(dtype)
    model.lm_head.weight = nn.Parameter(model.embed.weight.detach() * scale)
    if "format" in fields:
        dsquant.quantize_weights(model, include=["blocks", "lm_head"], **fields)
    else:
        calibration = None if "forward_dtype" in fields else [zero.TOKENS]
        dsquant.to_fp_quant(
            model, {**fields, "modules_to_not_convert": []}, calibration=calibration
        )
    return zero.with_lora(model) if lora else model


def optimizer_for(model, bits):
    return dsquant.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.01, bits=bits)


def train(model, optimizer, steps):
    """Both ranks take the same batch, so that their mean gradient is exactly one process's."""
    losses = []
    for step in steps:
        losses.append(zero.loss_of(model, step))
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    return [loss.item() for loss in losses]


def sharded(model, **options):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for unit in (*model.blocks, model.lm_head, model):
        fully_shard(unit, mesh=mesh, **options)
    return model


def fsdp_trains_and_resumes(fields, lora, folder):
    alone = converted(fields, lora=lora)
    expected = train(alone, optimizer_for(alone, 32), STEPS)
    model = sharded(converted(fields, lora=lora))
    assert train(model, optimizer_for(model, 32), STEPS) == expected

    def state(model, optimizer):
        return dict(
            zip(("model", "optimizer"), states.get_state_dict(model, optimizer), strict=True)
        )

    optimizer = optimizer_for(model, 8)
    train(model, optimizer, STEPS)
    dcp.save(state(model, optimizer), checkpoint_id=folder)
    resumed = sharded(converted(fields, lora=lora, scale=0.3))
    fresh = optimizer_for(resumed, 8)
    dcp.load(loaded := state(resumed, fresh), checkpoint_id=folder)
    states.set_state_dict(
        resumed, fresh, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
    )
    assert train(resumed, fresh, STEPS) == train(model, optimizer, STEPS)


def fsdp_exchanges_whole_checkpoints(fields):
    whole, other = converted(fields), converted(fields, scale=0.3)
    model, full = sharded(copy.deepcopy(other)), states.StateDictOptions(full_state_dict=True)
    states.set_model_state_dict(model, whole.state_dict(), options=full)
    assert torch.equal(zero.logits(model), zero.logits(whole))
    other.load_state_dict(states.get_model_state_dict(model, options=full))
    assert_identical(dict(other.state_dict()), dict(whole.state_dict()))

    half = sharded(copy.deepcopy(whole), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    assert zero.logits(half).dtype == torch.bfloat16
    assert torch.cosine_similarity(zero.logits(half).float(), zero.logits(whole), -1).min() > 0.95


def zero_trains_and_resumes(fields, lora, stage, offload, folder):
    bits = 32 if lora else 8

    def engine(scale=1.0):
        config = zero.make_config(stage, "fp32", offload, trains=True)
        config["optimizer"]["params"]["bits"] = bits
        return zero.start(converted(fields, lora=lora, scale=scale), config)

    alone = converted(fields, lora=lora)
    expected = train(alone, optimizer_for(alone, 32), STEPS)
    first, second = engine(), engine(scale=0.3)
    losses = zero.train(first, STEPS)
    same = 2 if bits == 8 else None  # the first update is made before any moment is rounded
    assert losses[:same] == expected[:same]
    first.save_checkpoint(folder)
    second.load_checkpoint(folder)
    assert zero.train(second, STEPS) == zero.train(first, STEPS)


def zero_swaps(fields, folder):
    expected = zero.logits(converted(fields, torch.bfloat16))
    engine = zero.start(converted(fields, torch.bfloat16), zero.make_config(offload=folder))
    zero.assert_runs_like(engine, expected)
    return [file.stat().st_size for file in zero.swap_files(engine)]


def zero_quantizes_by_its_config(fields):
    config = zero.make_config(dsquant={"weights": fields})
    expected = dsquant.quantize_weights(zero.Network().bfloat16(), **fields)
    zero.assert_runs_like(zero.start(zero.Network().bfloat16(), config), zero.logits(expected))


def zero_streams_a_folder(folder):
    zero.set_up()
    config, expected = zero.make_config(dtype="fp32"), support.logits(dsquant.load_model(folder))
    model = dsquant.load_model(folder, place=dsquant.deepspeed.Partitioner(config))
    engine = dsquant.deepspeed.inference_engine(model, config)
    assert all(hasattr(parameter, "ds_id") for parameter in model.parameters())
    assert torch.equal(support.logits(engine.module), expected)


def calibrate_on_unlike_data():
    batches = [torch.full((1, 16), 1.0 + dist.get_rank())]
    model = dsquant.to_fp_quant(nn.Sequential(nn.Linear(16, 4)), calibration=batches)
    return model[0].act_global_scale.item()

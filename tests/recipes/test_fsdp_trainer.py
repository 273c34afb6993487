"""The PyTorch engine's step, against a plain loop in one process."""

import pytest
import torch
import torch.distributed as dist

from dsquant.cli.train.fsdp_engine import FSDPTrainer
from dsquant.cli.train.fsdp_settings import Settings

pytestmark = pytest.mark.slow

STEPS, WARMUP, CLIPPING = 6, 3, 0.5
# With a large eps, a step depends on the size of the gradient, so a wrong factor shows.
ADAMW = {"lr": 0.05, "eps": 0.1, "weight_decay": 0.1}


def problem():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(70, 71), torch.nn.Tanh(), torch.nn.Linear(71, 5))
    inputs = torch.randn(STEPS, 12, 70)
    # The odd steps are clipped, and the even ones are not.
    return model, inputs, [0.1, 3.0] * (STEPS // 2)


def plain_losses():
    model, inputs, weights = problem()
    optimizer, losses, clipped = torch.optim.AdamW(model.parameters(), **ADAMW), [], []
    for step in range(STEPS):
        optimizer.param_groups[0]["lr"] = ADAMW["lr"] * min((step + 1) / WARMUP, 1)
        loss = (model(inputs[step]) - 1).square().mean()
        (loss * weights[step]).backward()
        clipped.append(torch.nn.utils.clip_grad_norm_(model.parameters(), CLIPPING) > CLIPPING)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert clipped == [False, True] * (STEPS // 2)
    return losses


def trainer_for(model, bits, settings, **params):
    config = Settings(
        optimizer={"type": "DSQuantAdamW", "params": {**ADAMW, "bits": bits, **params}},
        **{"gradient_clipping": CLIPPING, "warmup_steps": WARMUP, **settings},
        micro_batch_size=2,
        batch_size=12,
    )
    return FSDPTrainer(model, [model[0]], config)


def train(trainer, steps, overflow_at=()):
    _, inputs, weights = problem()
    losses, dtypes = torch.zeros(STEPS), set()
    for step in steps:

        def loss_of(micro_step, step=step):
            output = trainer.model(inputs[step].view(3, 2, 2, 70)[micro_step, dist.get_rank()])
            loss = (output.float() - 1).square().mean()
            losses[step] += loss.item() / 6
            dtypes.add(output.dtype)
            return loss * (1e9 if step in overflow_at and dist.get_rank() else weights[step])

        trainer.step(loss_of)
    dist.all_reduce(losses)
    return losses[list(steps)].tolist(), dtypes


def sharded_losses(settings):
    trainer = trainer_for(problem()[0], 32, settings)
    return *train(trainer, range(STEPS)), sum(held(trainer))


def held(trainer):
    return [getattr(p, "_local_tensor", p).numel() for p in trainer.model.parameters()]


@pytest.mark.parametrize(
    ("precision", "dtype", "tolerance"),
    [("fp32", torch.float32, 1e-5), ("bf16", torch.bfloat16, 5e-3), ("fp16", torch.float16, 1e-3)],
)
@pytest.mark.parametrize(
    ("settings", "copies"),
    [
        ({"strategy": "fsdp2"}, 1),
        ({"strategy": "fsdp2", "cpu_offload": True}, 1),
        ({"strategy": "hsdp", "shard_size": 1}, 2),
        ({"strategy": "hsdp", "shard_size": 2}, 1),
        ({"strategy": "fsdp1"}, 1),
        ({"strategy": "fsdp1", "use_orig_params": False}, 1),
        ({"strategy": "ddp"}, 2),
    ],
    ids=str,
)
@pytest.mark.sampled
def test_accumulation_clipping_and_warm_up(ranks, settings, copies, precision, dtype, tolerance):
    results = ranks(2).run(sharded_losses, {**settings, "precision": precision})
    losses, dtypes, _ = results[0]
    assert losses == pytest.approx(plain_losses(), rel=tolerance)
    assert dtypes == {dtype}
    assert sum(elements for *_, elements in results) == pytest.approx(5401 * copies, abs=2)


def in_groups_with_bf16_weights(strategy):
    settings = {"strategy": strategy, "precision": "pure_bf16"}
    trainer = trainer_for(problem()[0], 8, settings, groups={"float32": "2"}, master_bits=32)
    losses, _ = train(trainer, range(STEPS))
    assert {param.dtype for param in trainer.model.parameters()} == {torch.bfloat16}
    assert all("master_correction" in state for state in trainer.optimizer.state.values())
    groups = trainer.optimizer.param_groups
    return losses, [(len(g["params"]), g["bits"], g["weight_decay"]) for g in groups]


@pytest.mark.parametrize("strategy", ["fsdp2", "fsdp1", "ddp"])
def test_groups_and_master_bits_reach_the_optimizer(ranks, strategy):
    (losses, groups), _ = ranks(2).run(in_groups_with_bf16_weights, strategy)
    assert groups == [(1, 8, 0.1), (1, 32, 0.1), (2, 32, 0.0)]
    assert losses == pytest.approx(plain_losses(), rel=0.02)


def overflow_and_resume(strategy, folder):
    def fresh():
        return trainer_for(problem()[0], 8, {"strategy": strategy, "precision": "fp16"})

    whole, first, second = fresh(), fresh(), fresh()
    train(whole, [0], overflow_at=[0])
    assert not whole.optimizer.state
    train(first, [0], overflow_at=[0])
    first.save(folder)
    second.load(folder)
    assert second._progress == first._progress != fresh()._progress
    return [train(trainer, range(1, STEPS))[0] for trainer in (whole, first, second)]


@pytest.mark.parametrize("strategy", ["fsdp2", "fsdp1", "ddp"])
def test_an_overflow_on_one_rank_skips_the_step_and_a_save_then_changes_nothing(
    ranks, tmp_path, strategy
):
    (whole, saved, resumed), _ = ranks(2).run(overflow_and_resume, strategy, tmp_path)
    assert whole == saved == resumed
    assert whole[-1] < whole[0]


def rates_of_muon():
    model = problem()[0]
    block = {"type": "DSQuantMuon", "params": {"lr": 0.04, "adamw_lr": 0.004}}
    config = Settings(strategy="ddp", optimizer=block, warmup_steps=2)
    optimizer = FSDPTrainer(model, [model[0]], config).optimizer
    assert optimizer.process_group.size() == 2
    return [group["lr"] for group in optimizer.param_groups]


def test_the_warm_up_keeps_muons_two_rates_apart(ranks):
    assert ranks(2).run(rates_of_muon) == [[0.02, 0.002]] * 2

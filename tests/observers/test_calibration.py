"""Observers and calibration in quantize_weights, and their statistics across ranks."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from transformers.pytorch_utils import Conv1D

from dsquant import DSQuantError, quantize_weights
from dsquant.observers import (
    FixedObserver,
    MinMaxObserver,
    MSEObserver,
    PerAxis,
    PerGroup,
    PerRow,
    PerTensor,
)
from dsquant.weights.calibration import input_importance
from dsquant.weights.selection import select_weights
from dsquant.weights.slots import Slot
from tests.support import assert_identical

LOUDNESS = torch.logspace(-1, 1, 128)[torch.arange(128) * 37 % 128]


def layer_of(kind=nn.Linear):
    torch.manual_seed(1)
    layer = nn.Linear(128, 64) if kind is nn.Linear else Conv1D(64, 128)
    nn.init.normal_(layer.weight)
    return layer


def decoded(layer, *arguments, **settings):
    return quantize_weights(copy.deepcopy(layer), *arguments, **settings).weight.dequantize()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("options", [{}, {"group_dim": 0}, {"format": "int8", "group_size": 32}])
def test_the_min_max_observer_changes_nothing(dtype, options):
    layer = layer_of().to(dtype)
    assert_identical(decoded(layer, observer=MinMaxObserver, **options), decoded(layer, **options))


@pytest.mark.parametrize("kind", [nn.Linear, Conv1D])
@pytest.mark.parametrize("options", [{}, {"symmetric": True}, {"group_dim": 0}, {"group_dim": 1}])
def test_the_search_lowers_the_weights_error_and_calibration_the_outputs(kind, options):
    layer, inputs = layer_of(kind), torch.randn(512, 128) * LOUDNESS
    plain, searched, calibrated = (
        (decoded(layer, **options, **more) - layer.weight).detach()
        for more in ({}, {"observer": MSEObserver()}, {"calibration": inputs[:256].split(100)})
    )
    assert searched.square().sum() < 0.93 * plain.square().sum()
    outputs = [inputs[256:] @ (e.T if kind is nn.Linear else e) for e in (searched, calibrated)]
    inputs_share_groups = options.get("group_dim") != int(kind is Conv1D)
    limit = 0.85 if inputs_share_groups else 1.001
    assert outputs[1].square().sum() < limit * outputs[0].square().sum()


def test_rows_are_chosen_alike_however_many_are_taken_at_once():
    large, small = nn.Linear(128, 2100), nn.Linear(128, 100)
    small.weight.data = large.weight.data[2000:]
    for observer in (MSEObserver.with_args(steps=4), MinMaxObserver(granularity=PerRow())):
        assert_identical(
            decoded(large, observer=observer)[2000:], decoded(small, observer=observer)
        )


def test_an_observer_keeps_the_settings_that_it_was_given():
    layer = layer_of()
    weight = layer.weight.detach()
    whole = decoded(layer, observer=MinMaxObserver(granularity=PerTensor()))
    assert len(whole.unique()) <= 16
    torch.testing.assert_close(torch.stack(whole.aminmax()), torch.stack(weight.aminmax()))

    fixed = decoded(layer, observer=FixedObserver.with_args(scale=0.25, zero_point=6))
    torch.testing.assert_close(fixed, (weight * 4).round().clamp(-6, 9) / 4)
    scale = torch.rand(64, 1) + 0.1
    rows = FixedObserver(granularity=PerRow(), scale=scale[:, 0])
    expected = (weight / scale).round().clamp(-8, 7) * scale
    torch.testing.assert_close(decoded(layer, observer=rows, symmetric=True), expected)

    layer.weight.data[:, ::2] = 0
    on_grid = MSEObserver.with_args(zero_point_domain="int", preserve_zero=True)
    assert decoded(layer, observer=on_grid)[:, ::2].abs().max() < 1e-6


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.dropout = nn.Embedding(10, 64), nn.Dropout()
        self.used, self.unused, self.head = nn.Linear(64, 64), nn.Linear(64, 64), nn.Linear(64, 10)
        self.head.weight = self.embed.weight

    def forward(self, input_ids, attention_mask=None):
        return self.head(self.used(input=self.dropout(self.embed(input_ids))))


def test_importance_is_the_mean_square_without_padding_or_dropout():
    model, tokens = Masked(), torch.randint(10, (3, 7))
    mask = (torch.arange(7) < torch.tensor([[7], [2], [4]])).long()
    model.unused.eval()
    batches = iter([{"input_ids": tokens, "attention_mask": mask}, (tokens[:1],), tokens[1:2]])
    importance = input_importance(model, select_weights(model, "*"), batches)
    squares = model.embed(torch.cat([tokens[mask == 1], *tokens[:2]])).detach().square().mean(0)
    assert list(importance) == ["used"]
    torch.testing.assert_close(importance["used"][0], squares + 0.01 * squares.median())
    assert (model.dropout.training, model.unused.training) == (True, False)
    assert not model.used._forward_pre_hooks


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"observer": "mse"}, "one of dsquant.observers"),
        ({"observer": MSEObserver("symmetric")}, "symmetric=False"),
        ({"observer": MSEObserver(target_dtype=torch.uint8)}, "codes 0 to 255"),
        ({"observer": MSEObserver(granularity=PerGroup(32))}, "0: .*split the groups"),
        ({"observer": MSEObserver(granularity=PerAxis(1))}, "split the groups"),
        ({"observer": FixedObserver(scale=torch.ones(3))}, "3 scales"),
        ({"observer": MinMaxObserver, "calibration": [torch.ones(128)]}, "would ignore"),
        ({"calibration": []}, "no batches"),
        ({"calibration": torch.ones(4, 128)}, "iterable of batches"),
        ({"calibration": [torch.ones(128), torch.ones(5)]}, "fails on calibration batch 1"),
        ({"calibration": [torch.full((128,), torch.nan)]}, "gives 0 an input that is not finite"),
    ],
)
def test_what_does_not_fit_is_refused_and_the_model_stays(settings, message):
    model = nn.Sequential(layer_of())
    with pytest.raises(DSQuantError, match=message):
        quantize_weights(model, **settings)
    assert type(model[0].weight) is nn.Parameter
    assert not model[0]._forward_pre_hooks


def batches_of(rank):
    """The second of three ranks sees nothing."""
    generator = torch.Generator().manual_seed(rank)
    return [torch.randn(9, 128, generator=generator) * LOUDNESS for _ in range((2, 0, 1)[rank])]


def observe(batches, later):
    observers = [kind(target_dtype=torch.uint4, granularity=PerAxis(1)) for kind in LEARNERS]
    for observer in observers:
        observer.all_reduce()
        for data in (batches, later):
            for batch in data:
                observer(batch)
            observer.all_reduce()
    return [observer.calculate_qparams() for observer in observers]


LEARNERS = (MinMaxObserver, MSEObserver)


def on_a_rank():
    rank, errors = dist.get_rank(), []
    for fail in (
        lambda: decoded(layer_of(), calibration=[torch.ones(128 + (rank == 1))]),
        lambda: (o := MinMaxObserver(granularity=PerRow()), o(torch.ones(rank, 2)), o.all_reduce()),
    ):
        with pytest.raises(DSQuantError) as caught:
            fail()
        errors.append(str(caught.value))
    layer = layer_of()
    importance = input_importance(layer, {"": Slot(layer)}, batches_of(rank))
    weight = decoded(layer, calibration=batches_of(rank))
    return observe(batches_of(rank), batches_of(2 - rank)[:1]), importance, weight, errors


@pytest.mark.slow
def test_every_rank_gets_the_statistics_of_all(ranks):
    results, layer = ranks(3).run(on_a_rank), layer_of()
    everything = batches_of(0) + batches_of(2)
    alone = observe(everything, [batches_of(0)[0], batches_of(2)[0]])
    torch.testing.assert_close(results[0][0], alone)
    torch.testing.assert_close(
        results[0][1], input_importance(layer, {"": Slot(layer)}, everything)
    )
    for *statistics, (failed, mismatched) in results:
        assert_identical(statistics, list(results[0][:3]))
        assert "fails on calibration batch 0" in failed
        assert "(1,) and another (2,)" in mismatched

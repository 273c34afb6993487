"""`QuantizedWeight` against the floats that it decodes to."""

import copy
import io
import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from dsquant import DSQuantError, QuantizedWeight
from dsquant.formats.packing import Packing, packing_for
from tests.support import ROOT, assert_identical

pytestmark = pytest.mark.torch_versions

FIXTURE = ROOT / "tests" / "fixtures" / "integer_weights_v1.pt"


def make(format="int4", **options):
    return QuantizedWeight.from_float(torch.randn(16, 64), format, **{"group_size": 8, **options})


def reloaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


VIEWS = [
    lambda x: x.t(),
    lambda x: x[1:],
    lambda x: x[: len(x) // 2],
    lambda x: x[::3],
    lambda x: x[..., 8:24],
    lambda x: x[..., 3:],
    lambda x: x[-1:],
    lambda x: x[:0],
    lambda x: x.chunk(3, -1)[-1],
    lambda x: x.flatten(),
    lambda x: x[None].expand(2, *x.shape)[1],
    lambda x: x.contiguous(),
    lambda x: x.detach().clone(),
    lambda x: x.half(),
    lambda x: torch.cat([x, x], -1),
    copy.deepcopy,
    reloaded,
]


@given(
    st.lists(st.sampled_from(VIEWS), min_size=2, max_size=5), st.sampled_from([0, 1]), st.booleans()
)
def test_chains_of_views_match_floats(views, group_dim, inference):
    weight = make(group_dim=group_dim)
    expected = weight.dequantize()
    with torch.inference_mode(inference):
        for view in views:
            weight, expected = view(weight), view(expected)
            assert (weight.shape, weight.dtype) == (expected.shape, expected.dtype)
            assert torch.equal(weight + 0, expected)


@pytest.mark.parametrize("index", [slice(4, 8), 5, (slice(None), slice(8, 24))], ids=str)
def test_a_slice_between_groups_writes_through_and_spares_the_rest(index):
    weight, values = make(), torch.randn(16, 64)
    expected = weight.dequantize()
    expected[index] = QuantizedWeight.from_float(values, group_size=8).dequantize()[index]
    weight[index] = values[index]
    assert torch.equal(weight.dequantize(), expected)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda w: w[:, 3:5].copy_(torch.ones(2)), "whole groups"),
        (lambda w: w.add_(1e-3), "dequantize_weights"),
        (lambda w: torch.nn.init.normal_(w.data), "dequantize_weights"),
        (lambda w: setattr(w, "data", torch.ones(16, 64)), "cannot assign"),
        (lambda w: w.copy_(torch.full((16, 64), torch.nan)), "not finite"),
        (lambda w: w.copy_(torch.ones(3, 3)), "cannot copy shape"),
        (lambda w: w.copy_(make("int8")), "second time"),
        (lambda w: w.view(torch.uint8), "to_flat"),
    ],
)
def test_a_write_that_would_be_wrong_raises_and_changes_nothing(write, message):
    weight = make()
    before = weight.clone()
    with pytest.raises(DSQuantError, match=message):
        write(weight)
    assert_identical(weight.parts, before.parts)


def test_casts_and_its_own_values_change_no_byte():
    weight = make(symmetric=True)
    before = weight.clone()
    weight.copy_(weight.dequantize())
    weight.data = weight.data.half().bfloat16()
    assert weight.dtype == torch.bfloat16
    assert_identical(weight.parts, before.parts)
    assert torch.equal(weight.float().dequantize(), before.dequantize())


@pytest.mark.parametrize("symmetric", [False, True])
def test_new_weights_are_zeros_and_other_buffers_are_plain(symmetric):
    weight = make(symmetric=symmetric)
    assert not torch.empty_like(weight.to("meta"), device="cpu").dequantize().any()
    assert type(weight.new_zeros(3, 64)) is type(torch.randn_like(weight)) is torch.Tensor


@pytest.mark.parametrize(
    "factory",
    [
        *(torch.zeros_like, torch.empty_like, torch.ones_like, torch.rand_like),
        lambda weight: torch.zeros_like(weight.to("meta"), device="cpu"),
        lambda weight: torch.empty_like(weight, device=weight.device),
        lambda weight: torch.full_like(weight, 2),
        lambda weight: weight.new_zeros(weight.shape),
        lambda weight: weight.new_zeros(35, 64),
        lambda weight: weight.new_empty(32, 64),
        lambda weight: weight.new_zeros(weight.chunk(2, dim=1)[0].shape),
        lambda weight: weight.new_ones(32, 64),
        lambda weight: weight.new_full((32, 64), 2),
        lambda weight: weight.new_empty_strided((32, 64), (64, 1)),
    ],
)
def test_a_scratch_buffer_holds_what_is_put_in_it(factory):
    buffer = factory(make(group_dim=0))
    buffer[:] = values = torch.randn(buffer.shape)
    assert type(buffer) is torch.Tensor
    assert torch.equal(buffer, values)


def test_to_empty_keeps_a_weight_packed_also_on_its_own_device():
    layer = torch.nn.Linear(64, 16)
    layer.weight = torch.nn.Parameter(make(), requires_grad=False)
    assert type(layer.to_empty(device="cpu").weight) is QuantizedWeight


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("offset", [0, 1])
def test_the_flat_form_survives_odd_sizes_and_addresses(dtype, offset):
    weight = QuantizedWeight.from_float(torch.randn(3, 6), group_size=6)
    flat = weight.to_flat(dtype)
    flat = torch.cat([flat[:offset], flat])[offset:]
    read = QuantizedWeight.from_flat(weight.packing, flat)
    assert_identical(read.parts, weight.parts)
    assert read.parts["codes"].data_ptr() == flat.data_ptr()
    assert_identical(reloaded(read).parts, weight.parts)
    with pytest.raises(DSQuantError, match="elements"):
        QuantizedWeight.from_flat(weight.packing, flat[1:])


def test_kernels_are_not_given_memory_that_does_not_fit():
    weight = make()
    with pytest.raises(DSQuantError, match="needs the parts"):
        QuantizedWeight(weight.packing, {**weight.parts, "mins": torch.zeros(1)})
    with pytest.raises(DSQuantError, match="cannot multiply"):
        functional.linear(torch.ones(1, 63), weight)
    weight.parts["codes"].untyped_storage().resize_(0)
    with pytest.raises(DSQuantError, match="released"):
        functional.linear(torch.ones(1, 64), weight)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 3}, "Upgrade dsquant"),
        ({"version": None}, "without a version"),
        ({"format": "int3"}, "int3"),
        ({"group_size": 7}, "does not divide"),
        ({"shape": [16, -64]}, "shape"),
        ({"dtype": "int8"}, "cannot be read"),
        ({"more": 1}, "more"),
    ],
)
def test_descriptions_are_json_and_are_checked(change, message):
    packing = packing_for("int8", (16, 64), torch.bfloat16, symmetric=True)
    described = json.loads(json.dumps(packing.to_dict()))
    assert {Packing.from_dict(described)} == {packing}
    with pytest.raises(DSQuantError, match=message):
        Packing.from_dict({**described, **change})


def test_version_1_files_open():
    cases = torch.load(FIXTURE, weights_only=True)
    assert len(cases) == 3
    for case in cases:
        flat = QuantizedWeight.from_flat(Packing.from_dict(case["packing"]), case["flat"])
        assert torch.equal(case["weight"].dequantize(), case["decoded"])
        assert torch.equal(flat.dequantize(), case["decoded"])

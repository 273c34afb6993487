"""Stacked experts without an engine."""

import ast
import copy
import importlib
import inspect
import io
import json
import weakref
from pathlib import Path

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import dsquant
from dsquant import DSQuantError, QuantizedWeight, load_model, quantize_weights, save_model
from dsquant.formats.packing import Packing
from dsquant.hf.files import Files
from dsquant.kernels import weights as weight_kernels
from dsquant.tensors.weight_stacks import unstack
from dsquant.weights import packing_of
from dsquant.weights.calibration import input_importance
from dsquant.weights.layers import flatten_weights
from dsquant.weights.selection import select_weights
from tests.experts.support import (
    FAMILIES,
    TOKENS,
    decoded_twin,
    logits,
    packed_bytes,
    tiny,
    with_lora,
)
from tests.support import assert_identical


def experts_of(model):
    return model.get_submodule("model.layers.0.mlp.experts")


@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_takes_a_third_of_its_bytes_and_gives_its_twins_logits(family):
    model = tiny(family, torch.bfloat16, num_local_experts=8)
    before = sum(weight.nbytes for weight in model.parameters())
    quantize_weights(model)
    held = (w.packing.nbytes if hasattr(w, "packing") else w.nbytes for w in model.parameters())
    assert sum(held) <= 0.32 * before
    assert_identical(logits(model), logits(decoded_twin(model)))


@pytest.mark.parametrize("format", ["int4", "int8", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("family", ["qwen3", "gpt_oss"])
def test_each_expert_is_stored_as_a_linear_layer_would_be(family, format):
    model = tiny(family)
    floats = experts_of(model).down_proj.detach()
    stack = experts_of(quantize_weights(model, format)).down_proj
    assert stack.shape == floats.shape
    for ours, values in zip(
        unstack(stack), floats.mT if family == "gpt_oss" else floats, strict=True
    ):
        assert_identical(ours.parts, QuantizedWeight.from_float(values, format).parts)
    assert (stack.dequantize() - floats).norm() < 0.13 * floats.norm()
    assert_identical(stack[1:3].dequantize(), stack.dequantize()[1:3])
    assert_identical(stack[:, :, :32].dequantize(), stack.dequantize()[:, :, :32])
    assert Packing.from_dict(json.loads(json.dumps(stack.packing.to_dict()))) == stack.packing
    for tokens in (TOKENS, TOKENS[:1, :3]):  # a few tokens take other kernels
        torch.testing.assert_close(logits(model, tokens), logits(decoded_twin(model), tokens))


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
def test_activations_are_rounded_as_in_linear_layers(format):
    experts = experts_of(tiny("qwen3"))
    up, down = (nn.Linear(*stack.shape[:0:-1], bias=False) for stack in experts.parameters())
    up.weight.data, down.weight.data = experts.gate_up_proj.data[3], experts.down_proj.data[3]
    quantize_weights(nn.ModuleList([experts, up, down]), format, activations=True)
    hidden = torch.randn(20, 64)
    actual = experts(hidden, torch.full((20, 1), 3), torch.ones(20, 1))
    assert_identical(actual, down(experts._apply_gate(up(hidden))))


def registered_classes():
    for file in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py")):
        if "@use_experts_implementation" in (source := file.read_text(encoding="utf-8")):
            for node in ast.parse(source).body:
                if "use_experts" in str([*map(ast.unparse, getattr(node, "decorator_list", []))]):
                    yield f"transformers.models.{file.parent.name}.{file.stem}", node.name


class AnyConfig:
    """The sizes that any family's experts ask for."""

    hidden_act = mlp_hidden_act = hidden_activation = "silu"
    _experts_implementation = "eager"

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        if name.endswith(("_list", "limits")):  # one for each layer
            return [1.5]
        if name.endswith("experts"):
            return 3
        if "eps" in name or "swiglu" in name or "limit" in name or "beta" in name:
            return 1.5
        return 128 if "intermediate" in name or "ffn" in name else 64


def assert_like_its_own_code(module, name):
    kind = getattr(importlib.import_module(module), name)
    experts = kind(AnyConfig(), *[0] * ("layer_idx" in inspect.signature(kind).parameters))
    for parameter in experts.parameters():
        parameter.data.normal_(std=0.2)
    twin = decoded_twin(quantize_weights(experts))
    assert packing_of(experts, "down_proj")
    results, chosen = [], torch.rand(20, 3).topk(2).indices
    inputs = torch.randn(20, 64, requires_grad=True), torch.rand(20, 2, requires_grad=True)
    for each in (experts, twin):
        out = each(inputs[0], chosen, inputs[1])
        results.append((out, *torch.autograd.grad(out.sin().sum(), inputs)))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3, msg=lambda text: f"{name}: {text}")


@pytest.mark.parametrize(
    ("family", "name"),
    [("nemotron_h", "NemotronH"), ("ergo", "Ergo"), ("muse_spark", "MuseSpark"), ("aria", "Aria")],
)
def test_experts_without_a_gate_or_with_a_norm(family, name):
    module = f"transformers.models.{family}.modeling_{family}"
    pytest.importorskip(module)
    assert_like_its_own_code(module, f"{name}Experts")


@pytest.mark.exhaustive
def test_every_registered_family():
    classes = list(registered_classes())
    assert len(classes) > 20
    for module, name in classes:
        assert_like_its_own_code(module, name)


def test_a_flag_from_a_later_transformers_is_refused():
    model = tiny("qwen3")
    experts_of(model).has_pre_expert_norm = True
    with pytest.raises(DSQuantError, match="gate_up_proj: Qwen3MoeExperts has has_pre_expert_norm"):
        quantize_weights(model)
    quantize_weights(model, experts=False)


@pytest.fixture(scope="module")
def pair():
    experts = quantize_weights(experts_of(tiny("gpt_oss")))
    return experts, decoded_twin(experts)


@settings(max_examples=15)
@given(chosen=st.lists(st.tuples(*[st.integers(0, 5)] * 2), max_size=12))
def test_any_routing(pair, chosen):
    """5 is no expert."""
    chosen = torch.tensor(chosen, dtype=torch.long).view(-1, 2)
    hidden, shares = torch.randn(len(chosen), 64, requires_grad=True), torch.rand(len(chosen), 2)
    ours, twin = pair
    expected = hidden * 0
    for index in range(5):
        up = hidden @ twin.gate_up_proj[index] + twin.gate_up_proj_bias[index]
        down = twin._apply_gate(up) @ twin.down_proj[index] + twin.down_proj_bias[index]
        expected = expected + down * (shares * (chosen == index)).sum(1, keepdim=True)
    results = [
        (out, *torch.autograd.grad(out.sin().sum(), [hidden, module.down_proj_bias]))
        for out, module in [(ours(hidden, chosen, shares), ours), (expected, twin.requires_grad_())]
    ]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


class Largest(TorchDispatchMode):
    numel = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        made = (x for x in tree_leaves(result) if type(x) is torch.Tensor and not x.is_meta)
        self.numel = max([self.numel, *(x.numel() for x in made if x.is_floating_point())])
        return result


@pytest.mark.parametrize("family", ["qwen3", "gpt_oss"])
def test_only_experts_with_tokens_are_decoded_and_one_at_a_time(family, monkeypatch):
    model = with_lora(quantize_weights(tiny(family, num_local_experts=12)))
    experts, decode, made = model.model.model.layers[0].mlp.experts, weight_kernels.dequantize, []

    def watched(packing, parts, out=None):
        assert all(earlier() is None or earlier() is out for earlier in made)
        made.append(weakref.ref(decoded := decode(packing, parts, out)))
        return decoded

    monkeypatch.setattr(weight_kernels, "dequantize", watched)
    hidden, chosen = torch.randn(10, 64, requires_grad=True), torch.tensor([[1, 4], [4, 9]] * 5)
    with Largest() as largest:
        experts(hidden, chosen, torch.rand(10, 2)).sum().backward()
    assert len(made) == 3 * 2 * 2  # experts, projections, passes
    assert largest.numel == 256 * 64  # one expert's gate_up_proj


def test_routers_stay_unquantized_unless_experts_is_false():
    for include in (None, "*"):
        model = with_lora(tiny("phimoe"))
        assert not [name for name in select_weights(model, include) if "router" in name]
    model = quantize_weights(tiny("phimoe"), experts=False)
    assert packing_of(model.model.layers[0].mlp.router)
    assert not packing_of(experts_of(model), "down_proj")


def test_experts_are_never_frozen_without_a_word(caplog, tmp_path):
    tiny("qwen3").save_pretrained(tmp_path)
    for quantize in (
        lambda **o: quantize_weights(tiny("qwen3"), **o),
        lambda **o: load_model(tmp_path, **o),
    ):
        caplog.clear()
        quantize(experts=True)
        (model := quantize(experts=False))(TOKENS, labels=TOKENS).loss.backward()
        assert experts_of(model).down_proj.grad.any()
        assert "experts" not in caplog.text
        model = quantize()
        assert "To train them, pass experts=False" in caplog.text
    save_model(model, tmp_path / "packed")
    with pytest.raises(DSQuantError, match="experts=False needs the unquantized model"):
        load_model(tmp_path / "packed", experts=False)
    with pytest.raises(DSQuantError, match="experts='no'"):
        load_model(tmp_path, experts="no")
    experts_of(model).requires_grad_()
    with pytest.raises(DSQuantError, match="requires a gradient"):
        model(TOKENS)


@pytest.mark.parametrize("family", ["qwen3", "gpt_oss"])
def test_an_excluded_stack_trains_beside_a_packed_one(family):
    model = quantize_weights(tiny(family), exclude=["down_proj", "layers.1"])
    twin = decoded_twin(model)
    for each in (model, twin):
        each(TOKENS, labels=TOKENS).loss.backward()
    torch.testing.assert_close(*(experts_of(each).down_proj.grad for each in (model, twin)))
    assert model.model.layers[1].mlp.experts.config is model.config
    assert experts_of(twin).config is twin.config


@pytest.mark.parametrize("flat", [False, True])
def test_copies_casts_state_dicts_and_generation(flat):
    model = quantize_weights(tiny("gpt_oss"))
    expected, twin = logits(model), decoded_twin(model)
    if flat:
        flatten_weights(model, None)
    torch.save(model, file := io.BytesIO())
    copies = [copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)]
    for state in (model.state_dict(), tiny("gpt_oss").state_dict()):
        copies.append(quantize_weights(tiny("gpt_oss", initializer_range=0.5)))
        copies[-1].load_state_dict(state)
    assert_identical([logits(each) for each in copies], [expected] * 4)
    texts = [
        each.generate(TOKENS[:, :4], max_new_tokens=4, do_sample=False) for each in (model, twin)
    ]
    assert_identical(*texts)
    inputs = torch.randn(12, 64), torch.randint(5, (12, 2)), torch.rand(12, 2)
    expected = experts_of(twin)(*inputs)
    with torch.autocast("cpu", torch.bfloat16):
        rounded = [experts_of(model)(*inputs)]
    rounded.append(experts_of(model.bfloat16())(inputs[0].bfloat16(), *inputs[1:]))
    assert all(0 < (each - expected).norm() < 0.02 * expected.norm() for each in rounded)


@pytest.mark.parametrize("family", FAMILIES)
def test_loading_gives_the_same_bytes_and_a_saved_folder_reopens(family, tmp_path):
    tiny(family, num_local_experts=11).save_pretrained(tmp_path)
    expected = quantize_weights(tiny(family, torch.bfloat16, num_local_experts=11))
    save_model(loaded := load_model(tmp_path, dtype=torch.bfloat16), tmp_path / "packed")
    for model in (loaded, load_model(tmp_path / "packed"), load_model(tmp_path / "packed", "int4")):
        assert_identical(packed_bytes(model), packed_bytes(expected))
        assert_identical(logits(model), logits(loaded))
    with pytest.raises(DSQuantError, match="saved with group_size 64, not 32"):
        load_model(tmp_path / "packed", group_size=32, include="experts")


def test_experts_that_are_stored_apart_are_read_one_at_a_time(tmp_path, monkeypatch):
    tiny("mixtral").save_pretrained(tmp_path)
    read, live, most = Files.read, weakref.WeakValueDictionary(), []

    def watched(files, key):
        tensor = read(files, key)
        if "experts" in key:
            live[key] = tensor
            most.append(len(live))
        return tensor

    monkeypatch.setattr(Files, "read", watched)
    load_model(tmp_path)
    assert (len(most), max(most)) == (2 * 5 * 3, 2)


def test_a_value_that_is_not_finite_names_its_expert():
    model = tiny("qwen3")
    experts_of(model).down_proj.data[3, 0, 0] = torch.nan
    with pytest.raises(DSQuantError, match=r"layers.0.mlp.experts.down_proj\[3\]: cannot quantize"):
        quantize_weights(model)
    assert not packed_bytes(model)


class Routed(nn.Module):
    def __init__(self, family):
        super().__init__()
        self.experts = experts_of(tiny(family))

    def forward(self, hidden, chosen, attention_mask=None):
        return self.experts(hidden, chosen, torch.ones(chosen.shape))


@pytest.mark.parametrize("family", ["qwen3", "gpt_oss"])
def test_each_expert_is_calibrated_on_its_own_tokens(family):
    chosen = torch.arange(400).view(-1, 1) % 2  # so three experts see none
    hidden = torch.randn(400, 64) * (3 * torch.randn(2, 64)).sigmoid().pow(4)[chosen[:, 0]] * 4
    mask, model = (torch.arange(400) < 300).view(2, 200), Routed(family)
    batch = {"hidden": hidden, "chosen": chosen, "attention_mask": mask}
    importance = input_importance(model, select_weights(model), [batch])
    assert sorted(importance) == [
        f"experts.{p}_proj[{n}]" for p in ("down", "gate_up") for n in (0, 1)
    ]
    squares = hidden[1:300:2].square().mean(0)
    squares += squares.mean() * 8 / 150
    torch.testing.assert_close(
        importance["experts.gate_up_proj[1]"][0], squares + 0.01 * squares.median()
    )
    searched = quantize_weights(Routed(family), observer=dsquant.observers.MSEObserver)
    calibrated = quantize_weights(Routed(family), calibration=[batch])
    errors = [(each(**batch) - model(**batch)).norm() for each in (searched, calibrated)]
    assert errors[1] < 0.95 * errors[0]
    assert_identical(*(each.experts.down_proj[2:].parts for each in (calibrated, searched)))


def test_load_model_calibrates_experts(tmp_path):
    tiny("mixtral", num_hidden_layers=1).save_pretrained(tmp_path)
    plain, calibrated = (
        load_model(tmp_path, "nvfp4", calibration=c) for c in (None, [TOKENS[:1, :1]])
    )
    codes = (experts_of(model).down_proj.parts["codes"] for model in (plain, calibrated))
    assert torch.ne(*codes).flatten(1).any(1).sum() == 2  # those that the one token reached

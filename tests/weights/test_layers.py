"""`quantize_weights` on real layers, against the same model with decoded weights."""

import copy
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from dsquant import DSQuantError, QuantizedWeight, dequantize_weights, quantize_weights
from dsquant.kernels import weights as weight_kernels
from dsquant.weights.layers import flatten_weights, packing_of
from dsquant.weights.slots import Slot
from tests.support import assert_identical

pytestmark = pytest.mark.torch_versions

TOKENS = torch.arange(24).view(2, 12)
either_form = pytest.mark.parametrize("flat", [False, True], ids=["packed", "flat"])


class ScaledEmbedding(nn.Embedding):
    def forward(self, tokens):
        return super().forward(tokens) * 0.5


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = ScaledEmbedding(48, 64)
        self.attention = nn.MultiheadAttention(64, 2, batch_first=True)  # reads out_proj.weight
        self.mlp = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64, bias=False))
        self.lm_head = nn.Linear(64, 48, bias=False)
        self.lm_head.weight = self.embedding.weight

    def forward(self, tokens):
        hidden = self.embedding(tokens)
        return self.lm_head(self.mlp(self.attention(hidden, hidden, hidden)[0].contiguous()))


def quantized(model=None, flat=False, **options):
    model = quantize_weights(model or Model(), **{"include": "*", **options})
    if flat:
        flatten_weights(model, next(model.parameters()).dtype)
    return model


def decoded(model):
    return dequantize_weights(copy.deepcopy(model))


def names(model):
    return {name for name, layer in model.named_modules() if packing_of(layer)}


def gradients(model, output):
    model.zero_grad()
    output.float().square().sum().backward()
    return {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


@either_form
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_outputs_and_gradients_are_those_of_the_decoded_model(dtype, flat):
    model = quantized(Model().to(dtype), flat)
    plain = decoded(model)
    assert not names(plain)
    assert plain.lm_head.weight is plain.embedding.weight
    assert_identical(model(TOKENS), plain(TOKENS))
    assert model(TOKENS)._base is None
    assert_identical(gradients(model, model(TOKENS)), gradients(plain, plain(TOKENS)))
    with torch.inference_mode():
        one, expected = model.eval()(TOKENS[:1, :1]), plain.eval()(TOKENS[:1, :1])
    assert (one - expected).norm() < 8 * torch.finfo(dtype).eps * expected.norm()


@pytest.mark.parametrize(
    "options",
    [{}, {"format": "int8", "symmetric": True}, {"group_dim": 0, "group_size": 16}],
    ids=str,
)
def test_gpt2_generates_as_its_decoded_copy(options):
    import transformers

    config = transformers.GPT2Config(vocab_size=48, n_positions=32, n_embd=64, n_layer=1, n_head=2)
    model = quantized(transformers.GPT2LMHeadModel(config).eval(), **options)
    assert packing_of(model.transformer.h[0].mlp.c_fc).group_dim == 0
    assert model.lm_head.weight is model.transformer.wte.weight
    results = []
    for each in (model, decoded(model)):
        steps = each.generate(
            TOKENS, max_new_tokens=3, output_logits=True, return_dict_in_generate=True
        )
        results.append((steps.logits, gradients(each, each(TOKENS).logits)))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@either_form
def test_autocast_and_checkpointing(flat):
    model, results = quantized(flat=flat), []
    for each in (model, decoded(model)):
        with torch.autocast("cpu", torch.bfloat16):
            output = checkpoint(each, TOKENS, use_reentrant=False)
        results.append((output, gradients(each, output)))
    assert results[0][0].dtype == torch.bfloat16
    assert_identical(*results)


def test_no_decoded_weight_lives_until_the_backward_pass(monkeypatch):
    model, made, real = quantized(include=["mlp", "out_proj"]), [], weight_kernels.dequantize

    def watched(*args):
        made.append(weakref.ref((values := real(*args)).untyped_storage()))
        return values

    monkeypatch.setattr(weight_kernels, "dequantize", watched)
    output = model(TOKENS)
    assert [alive() for alive in made] == [None] * 3
    output.sum().backward()
    assert len(made) == 6


def test_the_backward_pass_reads_the_flat_parameter_afresh():
    """As ZeRO-3 does: the buffer is reused, and the weight comes back in another."""
    layer, inputs = quantized(nn.Linear(64, 8), flat=True), torch.randn(9, 64, requires_grad=True)
    expected, output, flat = layer.weight.dequantize().sum(0), layer(inputs), Slot(layer).parameter
    old, flat.data = flat.data, flat.data.clone()
    old.fill_(1)
    output.sum().backward()
    torch.testing.assert_close(inputs.grad[0], expected)


def test_embedding_options_and_bad_indices():
    layer = quantized(nn.Embedding(48, 64, padding_idx=3, max_norm=2.0))
    torch.testing.assert_close(layer(TOKENS), decoded(layer)(TOKENS))
    assert not layer(torch.tensor(3)).any()
    assert layer(TOKENS[:0]).shape == (0, 12, 64)
    for index in (-1, 48):
        with pytest.raises((IndexError, RuntimeError), match="out of"):
            layer(torch.tensor([index]))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {"attention.out_proj", "mlp.0", "mlp.2"}),
        ({"exclude": "mlp"}, {"attention.out_proj"}),
        ({"include": ["mlp.0", "*_proj"]}, {"attention.out_proj", "mlp.0"}),
        ({"include": "lm_head"}, {"lm_head", "embedding"}),
        ({"include": "*", "exclude": ["lm_head", "mlp.?"]}, {"attention.out_proj"}),
    ],
)
def test_patterns_choose_layers_and_ties_stay(options, expected):
    model = quantize_weights(Model(), **options)
    assert names(model) == expected
    assert model.lm_head.weight is model.embedding.weight
    frozen = {
        name for name, p in model.named_parameters(remove_duplicate=False) if not p.requires_grad
    }
    assert frozen == {f"{name}.weight" for name in expected}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"include": "mpl"}, "unknown layer 'mpl'. Did you mean 'mlp'"),
        ({"exclude": "proj"}, "exclude: unknown layer"),
        ({"include": []}, "no layer"),
        ({"format": "int5"}, "unknown format"),
        ({"symetric": True}, "Did you mean 'symmetric'"),
        ({"group_size": 128}, "out_proj: group_size=128 does not divide .* 64 would"),
        ({"group_size": 0}, "positive"),
        ({"group_dim": 2}, "group_dim=2"),
        ({}, "mlp.2: .* not finite"),
    ],
)
def test_a_refusal_names_the_cause_and_changes_nothing(options, message):
    model = Model()
    model.mlp[2].weight.data[5, 5] = torch.inf
    before = [(id(param), True) for param in model.parameters()]
    with pytest.raises(DSQuantError, match=message):
        quantize_weights(model, **options)
    assert [(id(param), param.requires_grad) for param in model.parameters()] == before


def test_a_weight_stays_frozen_when_it_is_moved_and_made_a_parameter_again():
    layer = quantized(nn.Linear(64, 8))
    torch.utils.swap_tensors(layer.weight, nn.Parameter(layer.weight.to("cpu", copy=True)))
    assert not layer.weight.requires_grad
    assert layer.double().requires_grad_().weight.requires_grad  # asked for, and so refused later


def test_what_cannot_be_quantized_or_trained_is_refused():
    with pytest.raises(DSQuantError, match="int4 already"):
        quantize_weights(quantized(), "int8")
    with pytest.raises(DSQuantError, match="parametrization"):
        quantize_weights(nn.utils.parametrizations.weight_norm(nn.Linear(64, 64)))
    for flat in (False, True):
        with pytest.raises(DSQuantError, match="frozen"):
            quantized(flat=flat).requires_grad_()(TOKENS)


@either_form
def test_casts_and_copies_keep_the_bytes_and_the_ties(flat):
    model = quantized(flat=flat)
    parts = copy.deepcopy(model.lm_head.weight.parts)
    for change in (nn.Module.half, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))):
        model = change(model)
        assert model(TOKENS).dtype == torch.float16
        assert_identical(model.lm_head.weight.parts, parts)
        assert model.lm_head._parameters["weight"] is model.embedding._parameters["weight"]
        assert isinstance(model.embedding, ScaledEmbedding)


def test_tying_by_assignment_shares_the_flat_parameter():
    model = quantized(flat=True)
    model.lm_head.weight = model.get_parameter("embedding.weight")  # as transformers does
    assert Slot(model.lm_head).parameter is Slot(model.embedding).parameter
    assert packing_of(model.lm_head)


def test_a_flat_parameter_that_was_cast_as_numbers_is_not_used():
    layer = quantized(nn.Linear(64, 8), flat=True)
    Slot(layer).parameter.data = Slot(layer).parameter.data.half()
    with pytest.raises(DSQuantError, match="destroyed"):
        layer(torch.ones(64))


@either_form
@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("stored", ["floats", "packed", "flat"])
def test_state_dicts_load_in_every_form(tmp_path, stored, assign, flat):
    source = Model()
    expected = quantized(copy.deepcopy(source))
    source = source.double() if stored == "floats" else quantized(source, stored == "flat")
    torch.save(source.state_dict(), tmp_path / "model.pt")
    state, model = torch.load(tmp_path / "model.pt", weights_only=True), quantized(flat=flat)
    given = dict(state)
    model.load_state_dict(state, assign=assign)
    assert all(state[key] is given[key] for key in given)
    assert names(model) == names(expected)
    assert_identical(model.float()(TOKENS), expected(TOKENS))


def test_a_plain_model_loads_a_quantized_state_dict():
    source, model = quantized(), Model()
    model.load_state_dict(source.state_dict())
    assert_identical(model(TOKENS), source(TOKENS))


def test_a_state_dict_that_does_not_fit_is_refused_by_key():
    model = quantized()
    damaged = QuantizedWeight.from_float(torch.randn(128, 64))
    damaged.parts["scales"][3] = 0
    for weight, message in [
        (QuantizedWeight.from_float(torch.randn(128, 64), "int8"), "assign=True"),
        (torch.randn(64, 128), "shape"),
        (torch.randn(99), "elements"),
        (torch.full((128, 64), torch.nan), "not finite"),
        (damaged, "damaged"),
    ]:
        with pytest.raises(DSQuantError, match=f"mlp.0.weight.*{message}"):
            model.load_state_dict({"mlp.0.weight": weight}, strict=False)


def test_a_flat_weight_of_the_other_16_bit_dtype_is_refused():
    state = quantized(nn.Linear(64, 8).bfloat16(), flat=True).state_dict()
    with pytest.raises(DSQuantError, match="weight is flat torch.bfloat16.*from torch.float16"):
        quantized(nn.Linear(64, 8).half()).load_state_dict(state)


def test_peft_trains_adapters_and_merges_them_without_rounding():
    import peft

    config = peft.LoraConfig(r=2, target_modules=["mlp.0"], init_lora_weights=False)
    model = quantized(peft.get_peft_model(Model(), config))
    assert not any("lora" in name for name in names(model))
    expected = model(TOKENS)
    assert all(grad.any() for grad in gradients(model, expected).values())
    packed = len(names(model))
    for safe in (False, True):
        merged = copy.deepcopy(model).merge_and_unload(safe_merge=safe)
        torch.testing.assert_close(merged(TOKENS), expected)
        assert len(names(merged)) == packed - 1


@pytest.mark.slow
def test_torch_compile_takes_a_whole_graph():
    model = quantized(nn.Sequential(nn.Embedding(48, 64), nn.Linear(64, 64), nn.Linear(64, 8)))
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert_identical(compiled(TOKENS), model(TOKENS))
    assert_identical(gradients(model, compiled(TOKENS)), gradients(model, model(TOKENS)))


def test_function_transforms_see_the_product():
    layer, inputs = quantized(nn.Linear(64, 8)), torch.randn(64)
    torch.testing.assert_close(torch.func.jacrev(layer)(inputs), layer.weight.dequantize())
    with pytest.raises(DSQuantError, match="quantizes its inputs"):
        torch.vmap(quantized(nn.Linear(64, 8), format="mxfp4", activations=True))(inputs[None])


def test_inputs_that_would_not_be_rounded_are_refused():
    options = {"format": "mxfp4", "activations": True}
    with pytest.raises(DSQuantError, match="attention.out_proj: .*activations=True would be"):
        quantized(**options)
    weight = quantized(exclude="out_proj", **options).mlp[0].weight
    for shape in [(64,), (3, 64), (2, 3, 64)]:  # as Falcon's layers multiply
        with pytest.raises(DSQuantError, match="would not round its inputs"):
            torch.ones(shape) @ weight.T


def test_a_model_that_is_mostly_out_of_reach_is_announced(caplog):
    quantized(flat=True)
    assert not caplog.text
    quantize_weights(nn.Sequential(nn.Conv1d(64, 64, 3), nn.Linear(64, 64)))
    assert "74% of the model stays unquantized, such as 0.weight" in caplog.text


def test_a_model_moves_while_its_graph_and_state_dict_are_alive():
    model = quantized(nn.Sequential(nn.Linear(64, 8)))
    output, state = model(torch.ones(64)), model.state_dict()
    model.half().share_memory()
    assert model[0].weight.is_shared()
    assert (model[0].weight.dtype, state["0.weight"].dtype) == (torch.float16, output.dtype)


def test_accelerate_offloads_packed_weights():
    import accelerate

    model, inputs = quantized(nn.Sequential(nn.Linear(64, 8))), torch.randn(9, 64)
    expected = model(inputs)
    assert_identical(accelerate.cpu_offload(model, torch.device("cpu"))(inputs), expected)
    assert model[0].weight.is_meta
    assert packing_of(model[0])

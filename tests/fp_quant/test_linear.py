"""`FPQuantLinear` and `to_fp_quant`, against the fp_quant package and its kernels' formulas."""

import copy
import dataclasses
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import dsquant
from dsquant import FPQuantConfig, FPQuantLinear, observers
from dsquant.kernels.rotations import rotation_matrix
from tests.fp_quant import oracles
from tests.fp_quant.oracles import MASTER, MODES, MX, PSEUDO, QUEST, distance, passes, rotated
from tests.support import assert_identical

H32 = rotation_matrix("hadamard", 32)


def linear(inputs=64, outputs=40, bias=True):
    layer = nn.Linear(inputs, outputs, bias)
    nn.init.normal_(layer.weight)
    return layer


def test_the_config_has_the_fields_and_defaults_of_transformers():
    import transformers

    for fields in ({}, MX, {**QUEST, **MASTER, "backward_dtype": "mxfp8"}):
        theirs, ours = transformers.FPQuantConfig(**fields), FPQuantConfig(**fields)
        assert ours.to_dict() == theirs.to_dict()
        assert ours == FPQuantConfig.from_dict(theirs) == FPQuantConfig.from_dict(theirs.to_dict())
        assert FPQuantLinear.from_linear(linear(), theirs).config == ours
    assert FPQuantConfig.from_dict({**ours.to_dict(), "exported_by": "a tool"}) == ours
    theirs = oracles.peer().FPQuantConfig(store_master_weights=True)
    assert FPQuantConfig.from_dict(theirs) == FPQuantConfig("mxfp4", "quest", "mxfp4", True)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"forward_dtype": "mxfp8"}, "forward_dtype"),
        ({"forward_method": "quest"}, "forward_method"),
        ({"backward_dtype": "mxfp8", **MASTER}, "backward_dtype"),
        ({"backward_dtype": "fp8", **MX}, "backward_dtype"),
        ({"backward_dtype": "mxfp4", **MX}, "store_master_weights"),
        ({"backward_dtype": "mxfp8", **MX, **MASTER, **PSEUDO}, "pseudoquantization"),
        ({"backward_dtype": "mxfp4", "hadamard_group_size": 64, **MX, **MASTER}, "group_size"),
        ({"hadamard_group_size": 16, **MX}, "hadamard_group_size"),
        ({"hadamard_group_size": 32.0}, "hadamard_group_size"),
        ({"transform_init": "dct"}, "transform_init"),
        ({"pseudoquantization": "false"}, "pseudoquantization"),
        ({"modules_to_not_convert": "lm_head"}, "modules_to_not_convert"),
        ({"store_master_weight": True}, "Did you mean 'store_master_weights'"),
        ({"format": "mxfp4"}, "unknown field 'format'"),
        ({"quant_method": "gptq"}, "quant_method"),
    ],
)
def test_an_invalid_config_names_its_field(fields, named):
    for make in (lambda: FPQuantConfig(**fields), lambda: FPQuantConfig.from_dict(fields)):
        with pytest.raises(dsquant.DSQuantError, match=named):
            make()


@pytest.mark.slow
@oracles.on_cpu
@pytest.mark.parametrize("master", [False, True])
@pytest.mark.parametrize(
    "fields", [MX, {**QUEST, "transform_init": "gsr"}, {**QUEST, "hadamard_group_size": 64}]
)
def test_pseudoquantization_gives_the_peers_output_and_gradients(fields, master):
    config, plain = {**fields, **PSEUDO, "store_master_weights": master}, linear(bias=master)
    theirs, ours = oracles.peer_layer(plain, config), FPQuantLinear.from_linear(plain, config)
    assert_identical(dict(ours.state_dict()), dict(theirs.state_dict()))
    inputs, grad = torch.randn(2, 9, 64) ** 3, torch.randn(2, 9, 40)
    torch.testing.assert_close(passes(ours, inputs, grad), passes(theirs, inputs, grad))
    if not master:
        assert distance(ours(inputs * 1e-9), theirs(inputs * 1e-9)) < 1e-6


@pytest.mark.parametrize("tokens", [3, 20])
@pytest.mark.parametrize("mode", MODES)
def test_nvfp4_gives_the_product_of_torchaos_operands(mode, tokens):
    plain, inputs, grad = linear(), torch.randn(tokens, 64), torch.randn(tokens, 40)
    layer = FPQuantLinear.from_linear(plain, MODES[mode], act_global_scale=20)
    rotation = rotation_matrix("hadamard", 16)
    weight = oracles.nvfp4(rotated(plain.weight.detach(), rotation), 3)[2]
    rounded = oracles.nvfp4(rotated(inputs, rotation), 20)[2]
    output, of_inputs, *_ = passes(layer, inputs, grad)
    assert distance(output, rounded @ weight.T + plain.bias) < 1e-6  # the bias is added once
    used = plain.weight if mode == "master" else rotated(weight, rotation.T)
    assert distance(of_inputs, grad.double() @ used.double()) < 1e-6


def expected_gradient(grad, operand, unclipped, config):
    """One product of FP-Quant's real backward pass, in float64."""

    def padded(matrix, rows=False):
        return functional.pad(matrix, (0, -matrix.shape[1] % 32, 0, rows * (-len(matrix) % 32)))

    if config.backward_dtype == "mxfp8":
        scale = config.global_scale
        left = oracles.mxfp8(padded(grad, rows=True), tile_rows=32)[2][: len(grad)]
        right = oracles.mxfp8(padded((operand.T * scale).float()))[2] / scale
    else:
        signed = H32 * (torch.randint(2, (32,)) * 2 - 1)
        sides = (rotated(padded(side), signed) for side in (grad, operand.T))
        left, right = (oracles.mxfp4(side, "abs_max")[2] for side in sides)
    return rotated(left @ right.T * unclipped, H32.T)


@pytest.mark.parametrize("method", ["abs_max", "quest"])
@pytest.mark.parametrize(
    ("backward", "master"), [("bf16", True), ("mxfp8", True), ("mxfp8", False), ("mxfp4", True)]
)
def test_each_backward_format_follows_the_real_kernels(backward, master, method):
    config, plain = FPQuantConfig("mxfp4", method, backward, master), linear()
    inputs, grad = torch.randn(70, 64), torch.randn(70, 40)
    exact = passes(copy.deepcopy(plain), inputs, grad)
    *_, rounded, kept_inputs = oracles.mxfp4(rotated(inputs, H32), method)
    *_, weight, kept_weight = oracles.mxfp4(rotated(plain.weight.detach(), H32), method)
    expected = [rounded @ weight.T + plain.bias, *exact[1:]]
    if backward != "bf16":
        expected[1] = expected_gradient(grad, weight, kept_inputs, config)
        expected[2] = expected_gradient(grad.T, rounded, kept_weight, config)
        assert 0.05 < distance(expected[1], exact[1]) < 0.5
    if not master:
        del expected[2]
    random_state = torch.get_rng_state()
    actual = passes(FPQuantLinear.from_linear(plain, config), inputs, grad)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert all(distance(*pair) < 1e-6 for pair in zip(actual, expected, strict=True))


TRAINED = [{**QUEST, **MASTER, "backward_dtype": kind} for kind in ("bf16", "mxfp8", "mxfp4")]
EVERY_KIND = [*TRAINED, {**MASTER, **PSEUDO}, QUEST, PSEUDO]


@pytest.mark.parametrize("config", EVERY_KIND)
def test_checkpointing_copying_and_empty_batches(config):
    layer = FPQuantLinear.from_linear(linear(), config)
    inputs, grad = torch.randn(3, 5, 64), torch.randn(3, 5, 40)
    expected = passes(layer, inputs, grad)
    for reentrant in (False, True):
        again = passes(
            layer, inputs, grad, lambda x, r=reentrant: checkpoint(layer, x, use_reentrant=r)
        )
        assert_identical(again, expected)
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert_identical(passes(twin, inputs, grad), expected)
    output, *gradients = passes(layer, inputs[:0], grad[:0])
    assert output.shape == (0, 5, 40)
    assert not any(gradient.any() for gradient in gradients)
    with torch.inference_mode():
        assert layer(inputs[0, 0]).shape == (40,)


@pytest.mark.parametrize("config", EVERY_KIND)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bits_by_casting_and_by_autocast(config, dtype):
    layer = FPQuantLinear.from_linear(linear(), config)
    inputs, grad = torch.randn(32, 64).to(dtype), torch.randn(32, 40).to(dtype)
    exact = passes(layer, inputs.float(), grad.float())
    automatic = passes(layer, inputs.float(), grad, torch.autocast("cpu", dtype)(layer))
    for actual in (automatic, passes(copy.deepcopy(layer).to(dtype), inputs, grad)):
        assert actual[0].dtype == dtype
        bound = 0.15 if config.get("backward_dtype") == "mxfp4" else 0.06
        assert all(distance(*pair) < bound for pair in zip(actual, exact, strict=True))


@pytest.mark.parametrize("config", TRAINED)
def test_gradients_do_not_depend_on_the_scale_of_the_loss(config):
    """The mean over a large batch makes them small."""
    layer = FPQuantLinear.from_linear(linear(), config)
    inputs, grad = torch.randn(8, 64), torch.randn(8, 40)
    expected = [gradient * 2**-40 for gradient in passes(layer, inputs, grad)[1:]]
    assert_identical(passes(layer, inputs, grad * 2**-40)[1:], expected)


@pytest.mark.parametrize("mode", MODES)
def test_the_backward_pass_takes_the_tensors_that_a_functional_call_gave(mode):
    layer, other = (
        FPQuantLinear.from_linear(linear(), MODES[mode], weight_global_scale=scale)
        for scale in (3, 40)
    )
    given = dict(other.requires_grad_(False).named_parameters()) | dict(other.named_buffers())
    inputs, grad = torch.randn(8, 64), torch.randn(8, 40)
    actual = passes(other, inputs, grad, lambda x: torch.func.functional_call(layer, given, x))
    assert_identical(actual, passes(other, inputs, grad))


@pytest.mark.slow
def test_a_compiled_model_gives_the_same():
    layer = FPQuantLinear.from_linear(linear(), TRAINED[1])
    inputs, grad = torch.randn(2, 8, 64), torch.randn(2, 8, 40)
    compiled = torch.compile(lambda x: layer(x * 1), backend="eager")
    assert_identical(passes(layer, inputs, grad, compiled), passes(layer, inputs, grad))


@pytest.mark.parametrize("shape", [(8, 64), (2, 4, 64)])
def test_a_hook_on_the_output_outlives_an_in_place_operator(shape):
    """FSDP2 gathers the weight for the backward pass in such a hook."""
    output, calls = FPQuantLinear.from_linear(linear())(torch.randn(shape)), []
    output.register_hook(calls.append)
    output.mul_(2).sum().backward()
    assert len(calls) == 1


@pytest.mark.parametrize("config", TRAINED)
def test_an_overflowing_gradient_reaches_the_loss_scaler(config):
    grad = torch.randn(8, 40)
    grad[2, 3] = torch.inf
    gradients = passes(FPQuantLinear.from_linear(linear(), config), torch.randn(8, 64), grad)[1:]
    assert not any(gradient.isfinite().all() for gradient in gradients)


@pytest.mark.parametrize(("fields", "bits"), [(MX, 4.25), ({}, 4.5 + 32 / 256)])
def test_a_packed_layer_holds_four_bits_and_keeps_nothing_for_backward(fields, bits):
    plain = linear(256, 64)
    layer, saved = FPQuantLinear.from_linear(plain, fields), []
    assert 8 * sum(part.nbytes for part in layer.weight.parts.values()) == bits * 256 * 64
    assert distance(layer.weight.dequantize(), plain.weight) < 0.13  # the rotation is undone
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda nothing: nothing):
        layer(torch.randn(20, 256, requires_grad=True))
    assert not saved


def test_a_global_scale_survives_casts():
    layer = FPQuantLinear.from_linear(linear(), MASTER, weight_global_scale=123456.0)
    assert layer.half().bfloat16().weight_global_scale.item() == 123456.0


@pytest.mark.parametrize("mode", ["packed", "pseudo"])
def test_a_rounded_weight_is_not_trained_in_silence(mode):
    layer = FPQuantLinear.from_linear(linear(), MODES[mode]).requires_grad_()
    with pytest.raises(dsquant.DSQuantError, match="store_master_weights"):
        layer(torch.randn(2, 64))


def network():
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 48), nn.Linear(48, 5))


def test_a_trained_model_is_packed_without_changing_its_output():
    config = FPQuantConfig(store_master_weights=True, modules_to_not_convert=["3"])
    inputs, target = torch.randn(64, 64), torch.randn(64, 5)
    model = dsquant.to_fp_quant(network(), config, calibration=[inputs])
    optimizer, losses = dsquant.AdamW(model.parameters(), lr=1e-2), []
    for _ in range(30):
        losses.append(functional.mse_loss(model(inputs), target))
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < losses[0] / 2
    trained = model(inputs)
    dsquant.to_fp_quant(model, dataclasses.replace(config, store_master_weights=False))
    assert (model[0].qweight.shape, type(model[3])) == ((32, 32), nn.Linear)
    assert torch.equal(model(inputs), trained)
    dsquant.dequantize_weights(model)
    assert type(model[0]) is nn.Linear
    assert model.state_dict().keys() == network().state_dict().keys()
    assert distance(model(inputs), trained) < 0.4


def test_a_spared_layer_stays_spared_under_its_adapter():
    import peft

    model = peft.get_peft_model(network(), peft.LoraConfig(target_modules=["0", "2"]))
    dsquant.to_fp_quant(model, {"modules_to_not_convert": ["2", "3"]})
    converted = [name for name, part in model.named_modules() if isinstance(part, FPQuantLinear)]
    assert converted == ["base_model.model.0.base_layer"]


def test_what_has_no_effect_is_warned_of():
    model = nn.ModuleDict({"vision": network(), "unused": linear()})
    model.forward = model["vision"].forward
    with pytest.warns(UserWarning) as caught:  # noqa: PT030
        dsquant.to_fp_quant(
            model, {"modules_to_not_convert": ["vision"]}, calibration=[torch.randn(4, 64)]
        )
    first, second = (str(warning.message) for warning in caught)
    assert "ends in 'vision', so it spares nothing" in first
    assert "1 layer(s) no input, unused" in second


def test_quantize_weights_leaves_master_weights_whole():
    model = dsquant.to_fp_quant(network(), MASTER)
    with pytest.raises(dsquant.DSQuantError, match="0: it is an FPQuantLinear"):
        dsquant.quantize_weights(model, "nvfp4")
    assert type(model[0].weight) is nn.Parameter


def test_observers_calibrate_the_global_scales():
    plain, inputs = nn.Sequential(linear()), torch.randn(32, 64) * 1e-3
    plain[0].bias.data.zero_()
    rotation = rotation_matrix("hadamard", 16)
    layer = dsquant.to_fp_quant(copy.deepcopy(plain), calibration=inputs.split(8))[0]
    for scale, values in [
        (layer.act_global_scale, inputs),
        (layer.weight_global_scale, plain[0].weight),
    ]:
        assert 1 - 2**-7 < scale * rotated(values, rotation).abs().max() / 2688 < 1.00001
        assert scale == scale.bfloat16()
    default = FPQuantLinear.from_linear(plain[0])
    assert distance(layer(inputs), plain(inputs)) < 0.16 < distance(default(inputs), plain(inputs))

    fixed = observers.FixedObserver.with_args(scale=1 / 40)
    layer = dsquant.to_fp_quant(copy.deepcopy(plain), observer=fixed)[0]
    assert (layer.weight_global_scale, layer.act_global_scale) == (40, 3)
    clipping = observers.MSEObserver.with_args(target_dtype=torch.int4)
    layer = dsquant.to_fp_quant(copy.deepcopy(plain), observer=clipping, calibration=[inputs])[0]
    assert layer.act_global_scale * rotated(inputs, rotation).abs().max() > 2688


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        (MX, {}, "3: hadamard_group_size=32 does not divide in_features=48"),
        ({}, {"calibration": [torch.full((2, 64), torch.nan)]}, "0: .*NaN"),
        ({}, {"observer": observers.MinMaxObserver(granularity=observers.PerRow())}, "PerTensor"),
        ({**MX, "modules_to_not_convert": ["3"]}, {"calibration": []}, "constants"),
        ({"modules_to_not_convert": ["0", "2", "3"]}, {}, "found no nn.Linear"),
        ({}, {"poison": True}, "2: cannot quantize values that are not finite"),
        (PSEUDO, {"poison": True}, "2: cannot quantize values that are not finite"),
    ],
)
def test_a_refused_conversion_names_its_cause_and_changes_nothing(config, options, message):
    model, options = network(), dict(options)
    if options.pop("poison", False):
        model[2].weight.data[1, 1] = torch.inf
    with pytest.raises(dsquant.DSQuantError, match=message):
        dsquant.to_fp_quant(model, config, **options)
    assert not any(isinstance(layer, FPQuantLinear) for layer in model)

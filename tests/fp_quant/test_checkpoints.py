"""FP-Quant's keys and `quantization_config`, in state dicts and in folders."""

import copy
import json
import warnings

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn import functional

import dsquant
from dsquant import FPQuantConfig, FPQuantLinear
from dsquant.kernels.rotations import rotation_matrix
from tests.fp_quant import oracles
from tests.fp_quant.oracles import MASTER, MODES, MX, PSEUDO, QUEST, distance, rotated
from tests.hf.support import TOKENS, logits, rewrite, tiny
from tests.support import assert_identical

INPUTS = torch.randn(12, 96, generator=torch.Generator().manual_seed(5))
Q_PROJ = "model.layers.0.self_attn.q_proj"


def layer(config, bias=False):
    return FPQuantLinear(96, 40, config, bias)


def exported(fields, matrix, global_scales=(3.0, 3.0)):
    """A packed layer as FP-Quant's exporter writes it, by the oracles, and its output."""

    def rounded(values, scale):
        y = rotated(values, matrix)
        return oracles.mxfp4(y, "abs_max") if fields == MX else oracles.nvfp4(y, scale)

    codes, scales, weight, *_ = rounded(torch.randn(40, 96), global_scales[0])
    state = {"qweight": codes, "scales": scales}
    state |= {f"{way}_hadamard_matrix": matrix.clone() for way in ("forward", "backward")}
    for name, scale in zip(("weight", "act"), global_scales, strict=True):
        state[f"{name}_global_scale"] = torch.tensor([scale])
    return state, rounded(INPUTS, global_scales[1])[2] @ weight.T, rotated(weight, matrix.T)


@pytest.mark.slow
@oracles.on_cpu
@pytest.mark.parametrize("fields", [MX | PSEUDO, QUEST | PSEUDO | MASTER])
def test_the_peers_layer_and_ours_load_each_other(fields):
    theirs, ours = oracles.peer_layer(nn.Linear(96, 40, False), fields), layer(fields)
    ours.load_state_dict(theirs.state_dict())
    assert torch.equal(ours(INPUTS), theirs(INPUTS))
    ours = layer(fields)
    theirs.load_state_dict(ours.state_dict())
    assert torch.equal(theirs(INPUTS), ours(INPUTS))


@pytest.mark.parametrize("fields", [MX, {}])
def test_a_packed_layer_fills_the_peers_tensors(fields, monkeypatch):
    """Its products need a Blackwell card, but it can be built, and loaded strictly."""
    package = oracles.peer()
    monkeypatch.setattr(package.module.linear, "HAS_QUTLASS", True)
    theirs, plain = package.FPQuantLinear(96, 40, oracles.peer_config(fields)), nn.Linear(96, 40)
    nn.init.normal_(plain.weight)
    theirs.weight = theirs.dqweight = None
    theirs.load_state_dict(FPQuantLinear.from_linear(plain, fields).state_dict())
    y = rotated(plain.weight.detach(), theirs.forward_hadamard_matrix)
    expected = oracles.mxfp4(y, "abs_max") if fields else oracles.nvfp4(y, 3)
    assert_identical((theirs.qweight, theirs.scales), expected[:2])


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("kind", ["hadamard", "identity", "foreign"])
@pytest.mark.parametrize(("fields", "size"), [(MX, 32), ({}, 16)])
def test_the_exporters_tensors_load_with_any_matrix(fields, size, kind, padded, assign):
    foreign = torch.linalg.qr(torch.randn(size, size)).Q
    matrix = foreign if kind == "foreign" else rotation_matrix(kind, size)
    state, output, weight = exported(fields, matrix, (3.0, 3.0) if fields else (401.3, 77.7))
    given = dict(state)
    if padded:
        typed = torch.float8_e8m0fnu if fields else torch.float8_e4m3fn
        widths = (0, -state["scales"].shape[1] % 4, 0, 128 - 40)
        given["scales"] = functional.pad(state["scales"], widths, value=255).view(typed)
    loaded = FPQuantLinear(96, 40, fields, False, "meta" if assign else "cpu")
    loaded.load_state_dict(given, assign=assign)
    assert distance(loaded(INPUTS), output) < 1e-6
    assert_identical(dict(loaded.state_dict()), state)
    if kind == "foreign":
        with pytest.raises(dsquant.DSQuantError, match="only its FPQuantLinear"):
            loaded.weight.dequantize()
    else:
        assert distance(loaded.weight.dequantize(), weight) < 1e-6
    assert distance(dsquant.dequantize_weights(loaded).weight, weight) < 1e-6


@pytest.mark.parametrize("mode", MODES)
def test_early_mxfp4_checkpoints_need_no_global_scales(mode):
    saved, loaded = layer(MX | MODES[mode]), layer(MX | MODES[mode])
    state = {key: value for key, value in saved.state_dict().items() if "global" not in key}
    loaded.load_state_dict(state)
    assert torch.equal(loaded(INPUTS), saved(INPUTS))


@pytest.mark.parametrize("mode", MODES)
def test_full_precision_and_master_weights_are_quantized_as_they_load(mode):
    plain, loaded = nn.Linear(96, 40), layer(MODES[mode], bias=True)
    loaded.load_state_dict(plain.state_dict())
    assert torch.equal(loaded(INPUTS), FPQuantLinear.from_linear(plain, MODES[mode])(INPUTS))
    master = FPQuantLinear.from_linear(plain, MASTER, weight_global_scale=500, act_global_scale=9)
    loaded.load_state_dict(master.state_dict())
    assert distance(loaded(INPUTS), master(INPUTS)) < 1e-6


@pytest.mark.parametrize(
    ("fields", "key", "change"),
    [
        ({}, "scales", None),
        ({}, "qweight", None),
        ({}, "weight_global_scale", None),
        (PSEUDO, "act_global_scale", None),
        (MASTER, "act_global_scale", None),
        (MX, "forward_hadamard_matrix", None),
        (MX, "forward_hadamard_matrix", lambda matrix: torch.eye(64)),
        (MX, "forward_hadamard_matrix", lambda matrix: matrix / 0),
        (MX, "weight_global_scale", lambda scale: scale / 3),
        ({}, "act_global_scale", lambda scale: scale * 0),
        (MX, "scales", lambda scales: scales[:, :2]),
        (MX, "scales", lambda scales: scales | 255),
        (MX, "scales", lambda scales: scales.view(torch.float8_e4m3fn)),
        (MX, "qweight", lambda codes: codes.float()),
        (PSEUDO, "dqweight", lambda weight: weight[1:]),
        (PSEUDO, "dqweight", lambda weight: weight / 0),
    ],
)
def test_a_missing_or_wrong_tensor_is_named_and_nothing_is_loaded(fields, key, change):
    model, state = nn.ModuleDict({"fc": layer(fields)}), layer(fields).state_dict(prefix="fc.")
    before, tensor = copy.deepcopy(model.state_dict()), state.pop(f"fc.{key}")
    if change:
        state[f"fc.{key}"] = change(tensor)
    with pytest.raises(dsquant.DSQuantError, match=rf"fc\.{key}"):
        model.load_state_dict(state, strict=False)
    assert_identical(model.state_dict(), before)


def test_a_packed_weight_never_parts_from_its_global_scale():
    plain = nn.Linear(96, 40, False)
    saved, loaded = FPQuantLinear.from_linear(plain, weight_global_scale=900), layer({})
    before, state = loaded(INPUTS), saved.state_dict()
    buffers = {key: value for key, value in state.items() if key not in ("qweight", "scales")}
    loaded.load_state_dict(buffers, strict=False)  # a checkpoint without frozen weights
    assert torch.equal(loaded(INPUTS), before)
    with pytest.raises(dsquant.DSQuantError, match="comes without its weight"):
        loaded.load_state_dict({"forward_hadamard_matrix": torch.eye(16)}, strict=False)
    with pytest.raises(dsquant.DSQuantError, match="lacks .*weight_global_scale"):
        loaded.load_state_dict({"weight": saved.weight}, strict=False)
    with pytest.raises(dsquant.DSQuantError, match="load_state_dict"):
        saved.weight.copy_(plain.weight.detach())
    for key, tensor in loaded.state_dict().items():  # as distributed checkpoints load
        tensor.copy_(state[key])
    assert torch.equal(loaded(INPUTS), saved(INPUTS))
    assert torch.equal(dsquant.dequantize_weights(loaded).weight, saved.weight.dequantize())


@pytest.mark.parametrize("mode", MODES)
def test_weights_that_an_old_global_scale_would_clip_are_warned_of(mode):
    plain, observer = nn.Sequential(nn.Linear(96, 40)), dsquant.observers.MinMaxObserver
    model = dsquant.to_fp_quant(copy.deepcopy(plain), MODES[mode], observer=observer)
    with warnings.catch_warnings(action="error"):
        model.load_state_dict(plain.state_dict())
    nn.init.normal_(plain[0].weight)
    with pytest.warns(UserWarning, match=r"0\.weight reaches .* clips it"):
        model.load_state_dict(plain.state_dict())


def saved_tensors(folder):
    files = folder.glob("*.safetensors")
    return {
        key: value for file in files for key, value in safetensors.torch.load_file(file).items()
    }


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("llama", {}),
        ("llama", QUEST | PSEUDO),
        ("tied", MX | MASTER | {"modules_to_not_convert": []}),
        ("tied", MX | {"modules_to_not_convert": ["down_proj"]}),
        ("tied", PSEUDO | {"modules_to_not_convert": []}),
        ("bert", {"modules_to_not_convert": ["decoder"]}),
        ("mixtral", MX),
    ],
)
def test_quantizing_on_load_and_saving(family, fields, tmp_path):
    tiny(family).save_pretrained(tmp_path / "plain")
    expected, placed = dsquant.to_fp_quant(tiny(family), fields), []
    model = dsquant.load_model(
        tmp_path / "plain", quantization_config=fields, place=lambda _, name, p: placed.append(p)
    )
    assert sorted(map(id, placed)) == sorted(map(id, model.parameters()))
    model.tie_weights()
    assert torch.equal(logits(model), logits(expected))
    for number, source in enumerate((model, expected)):
        dsquant.save_model(source, tmp_path / str(number))
        config = json.loads((tmp_path / f"{number}/config.json").read_text())
        assert config["quantization_config"] == FPQuantConfig(**fields).to_dict()
        again = dsquant.load_model(tmp_path / str(number))
        assert_identical(dict(again.state_dict()), dict(expected.state_dict()))
        assert torch.equal(logits(again), logits(expected))


@pytest.mark.slow
@oracles.on_cpu
def test_the_peers_model_and_ours_open_each_others_folders(tmp_path):
    import transformers

    fields = MX | PSEUDO
    theirs = tiny("llama")
    oracles.peer().replace_quantize_with_fp_quant_linear(theirs, oracles.peer_config(fields))
    theirs.config.quantization_config = transformers.FPQuantConfig(**fields)
    theirs.save_pretrained(tmp_path / "theirs")
    stand_ins = {f"{Q_PROJ}.{key}": torch.zeros(0) for key in ("weight", "qweight", "scales")}
    rewrite(tmp_path / "theirs", lambda tensors: tensors | stand_ins)
    assert torch.equal(logits(dsquant.load_model(tmp_path / "theirs")), logits(theirs))

    ours = dsquant.to_fp_quant(tiny("llama", initializer_range=0.1), fields)
    dsquant.save_model(ours, tmp_path / "ours")
    theirs.load_state_dict(saved_tensors(tmp_path / "ours"))
    assert torch.equal(logits(theirs), logits(ours))
    described = transformers.AutoConfig.from_pretrained(tmp_path / "ours").quantization_config
    assert transformers.FPQuantConfig.from_dict(described) == theirs.config.quantization_config


def test_calibrated_master_weights_are_packed_as_they_load(tmp_path):
    tiny("llama").save_pretrained(tmp_path / "plain")
    model = dsquant.load_model(tmp_path / "plain", quantization_config=MASTER, calibration=[TOKENS])
    direct = dsquant.to_fp_quant(tiny("llama"), MASTER, calibration=[TOKENS])
    assert_identical(*(each.get_submodule(Q_PROJ).state_dict() for each in (model, direct)))
    assert model.get_submodule(Q_PROJ).act_global_scale > 100
    dsquant.save_model(model, tmp_path / "masters")
    packed = dsquant.load_model(tmp_path / "masters", quantization_config={})
    assert packed.get_submodule(Q_PROJ).qweight.dtype == torch.uint8
    assert torch.equal(logits(packed), logits(model))


def test_a_packed_checkpoint_takes_another_backward_format(tmp_path):
    dsquant.save_model(dsquant.to_fp_quant(tiny("llama"), MX), tmp_path)
    model = dsquant.load_model(tmp_path, quantization_config=MX | {"backward_dtype": "mxfp8"})
    assert model.get_submodule(Q_PROJ).config.backward_dtype == "mxfp8"


def test_a_model_of_mixed_layers_is_saved_as_it_is(tmp_path):
    model = tiny("llama").bfloat16()
    mlp = model.model.layers[0].mlp
    mlp.up_proj = FPQuantLinear.from_linear(mlp.up_proj)
    dsquant.quantize_weights(model, include="down_proj")
    dsquant.save_model(model, tmp_path / "mixed")
    loaded = dsquant.load_model(tmp_path / "mixed")
    loaded.model.rotary_emb = model.model.rotary_emb  # which the cast has rounded
    assert torch.equal(logits(loaded), logits(model))
    dsquant.save_model(dsquant.dequantize_weights(loaded), tmp_path / "floats")
    assert "quantization_config" not in (tmp_path / "floats/config.json").read_text()
    mlp.gate_proj = FPQuantLinear.from_linear(mlp.gate_proj, MX)
    with pytest.raises(dsquant.DSQuantError, match="up_proj and .*gate_proj have different"):
        dsquant.save_model(model, tmp_path / "unlike")


@pytest.mark.parametrize(
    ("without", "options", "message"),
    [
        ("scales", {}, f"{Q_PROJ}.scales"),
        ("weight_global_scale", {}, f"{Q_PROJ}.weight_global_scale"),
        (None, {"quantization_config": MX}, "forward_dtype='nvfp4', not 'mxfp4'"),
        (None, {"quantization_config": MASTER}, "store_master_weights=False, not True"),
        (None, {"format": "int4"}, "leave out format"),
        (None, {"calibration": [TOKENS]}, "calibrated anew"),
    ],
)
def test_a_folder_that_cannot_be_loaded_so_says_why(without, options, message, tmp_path):
    model = dsquant.to_fp_quant(tiny("llama"))
    model.config.quantization_config = FPQuantConfig().to_dict()
    model.config.save_pretrained(tmp_path)
    state = {
        key: value for key, value in model.state_dict().items() if key != f"{Q_PROJ}.{without}"
    }
    safetensors.torch.save_file(state, tmp_path / "model.safetensors")
    with pytest.raises(dsquant.DSQuantError, match=message):
        dsquant.load_model(tmp_path, **options)

"""Checkpoints of other libraries decode to the very values that those libraries give."""

import json

import pytest
import safetensors.torch
import torch
import transformers

import dsquant
from dsquant import DSQuantError, QuantizedWeight
from dsquant.hf.files import Files
from tests.experts.support import decoded_twin, logits, packed_bytes
from tests.foreign import support
from tests.foreign.support import CASES, as_stored, case, digest, write
from tests.hf.support import rewrite, tiny, with_stored_transposes
from tests.support import assert_identical

Q = "model.layers.0.self_attn.q_proj"
EXPERT = "model.layers.0.block_sparse_moe.experts.1"


def assert_decodes_as_its_library(model, name):
    expected, stored = case(name)["digests"], as_stored(model)
    assert {key: digest(stored[key]) for key in expected} == expected


@pytest.mark.parametrize("name", CASES)
def test_the_weights_are_the_librarys_and_stay_packed(name, tmp_path):
    model = dsquant.load_model(write(name, tmp_path / "theirs"))
    assert_decodes_as_its_library(model, name)
    assert len(packed_bytes(model)) == (2 if name == "gpt-oss" else 6)
    assert not hasattr(model.config, "quantization_config")
    dsquant.save_model(model, tmp_path / "ours")
    assert_identical(packed_bytes(dsquant.load_model(tmp_path / "ours")), packed_bytes(model))
    model = dsquant.load_model(tmp_path / "theirs", dtype=torch.float32)
    torch.testing.assert_close(logits(model), logits(decoded_twin(model)), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("nested", [False, True])
def test_a_folder_that_transformers_saved_from_bitsandbytes(nested, tmp_path):
    tiny("tied").bfloat16().save_pretrained(tmp_path / "plain")
    settings = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=nested
    )
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "plain", quantization_config=settings, device_map="cpu"
    )
    theirs.save_pretrained(tmp_path / "nf4")
    ours = dsquant.load_model(tmp_path / "nf4")
    assert len(packed_bytes(ours)) == 7
    assert_identical(
        decoded_twin(ours).state_dict(), theirs.dequantize(torch.bfloat16).state_dict()
    )


def test_another_dtype_changes_no_byte(tmp_path):
    wanted = dsquant.load_model(write("awq", tmp_path), dtype=torch.bfloat16)
    assert logits(wanted).dtype == torch.bfloat16
    assert_identical(packed_bytes(wanted), packed_bytes(dsquant.load_model(tmp_path)))


def test_a_format_takes_only_the_layers_that_are_in_floats(tmp_path, caplog):
    model = dsquant.load_model(write("gpt-oss", tmp_path), "int4")
    assert_decodes_as_its_library(model, "gpt-oss")
    assert model.model.layers[0].self_attn.q_proj.weight.packing.format == "int4"
    assert "2 weights stay as they are" in caplog.text
    with pytest.raises(DSQuantError, match="Did you mean 'symmetric'"):
        dsquant.load_model(write("awq", tmp_path / "awq"), "int4", symetric=True)


def test_experts_that_are_only_partly_packed_are_decoded_and_never_rounded(tmp_path, caplog):
    stored = as_stored(dsquant.load_model(write("gptq-v2", tmp_path)))

    def unpack_one(tensors):
        for key in [key for key in tensors if key.startswith(f"{EXPERT}.w2")]:
            del tensors[key]
        tensors[f"{EXPERT}.w2.weight"] = stored[f"{EXPERT}.w2.weight"].clone()

    model = dsquant.load_model(write("gptq-v2", tmp_path, unpack_one), "int8", 32)
    assert not isinstance(model.model.layers[0].mlp.experts.down_proj, QuantizedWeight)
    assert "cannot hold model.layers.0.mlp.experts.down_proj packed" in caplog.text
    assert_decodes_as_its_library(model, "gptq-v2")


def test_version_1_zero_points_of_zero_borrow_from_their_neighbours(tmp_path):
    def with_zeros(tensors, less=0):
        for key in (key for key in tensors if key.endswith("qzeros")):
            tensors[key] = (tensors[key] & 0x7F0FF00F) - less

    v2 = dsquant.load_model(write("gptq-v2", tmp_path / "v2", with_zeros))
    v1 = write("gptq-v2", tmp_path, lambda t: with_zeros(t, 0x11111111), checkpoint_format="gptq")
    assert_identical(packed_bytes(dsquant.load_model(v1)), packed_bytes(v2))


def test_gptq_with_other_settings_for_some_layers(tmp_path):
    def mix(tensors):
        tensors |= {k: v for k, v in case("gptq-8")["tensors"].items() if k.startswith(Q)}

    overrides = {"+:.*q_proj": {"bits": 8, "group_size": 32, "sym": False}}
    model = dsquant.load_model(write("gptq", tmp_path, mix, dynamic=overrides))
    assert digest(as_stored(model)[f"{Q}.weight"]) == case("gptq-8")["digests"][f"{Q}.weight"]
    with pytest.raises(DSQuantError, match=f"{Q}.qzeros has the shape"):
        dsquant.load_model(write("gptq", tmp_path, mix))


def test_fp8_with_short_tiles_and_with_stacked_experts(tmp_path):
    """DeepSeek-V3 has both sizes that 128 does not divide, and transformers saves stacks."""
    plain, tensors, expected = support.model(), {}, {}
    for key, value in plain.state_dict().items():
        tensors[key] = expected[key] = value
        if "proj" in key:
            *experts, rows, columns = value.shape
            scales = torch.rand(*experts, -(-rows // 40), -(-columns // 40))
            codes = (value * 100).to(torch.float8_e4m3fn)
            tensors |= {key: codes, f"{key}_scale_inv": scales}
            spread = scales.repeat_interleave(40, -1).repeat_interleave(40, -2)
            expected[key] = (codes.float() * spread[..., :rows, :columns]).bfloat16()
    write("fp8", tmp_path, weight_block_size=[40, 40])
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    model = dsquant.load_model(tmp_path)
    assert len(packed_bytes(model)) == 6
    assert_identical(dict(decoded_twin(model).state_dict()), expected)


def test_fp8_under_the_names_of_autofp8(tmp_path):
    def renamed(tensors):
        for key in [key for key in tensors if key.endswith("_scale_inv")]:
            tensors[key.removesuffix("_inv")] = tensors.pop(key).view(())
            tensors[key.replace("weight_scale_inv", "input_scale")] = torch.ones(())

    model = dsquant.load_model(write("fp8-per-tensor", tmp_path, renamed))
    assert_decodes_as_its_library(model, "fp8-per-tensor")


def test_fp8_stacks_that_transformers_transposes_stay_packed(tmp_path):
    expected = with_stored_transposes(tmp_path).state_dict()

    def to_fp8(tensors):
        for key in [key for key in tensors if ".experts." in key]:
            experts, rows, columns = tensors[key].shape
            scales = tensors[f"{key}_scale_inv"] = torch.rand(experts, rows // 16, columns // 32)
            tensors[key] = (tensors[key] * 100).to(torch.float8_e4m3fn)
            spread = scales.repeat_interleave(16, 1).repeat_interleave(32, 2)
            expected[key] = (tensors[key].float() * spread).bfloat16().mT
        return tensors

    rewrite(tmp_path, to_fp8)
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [16, 32]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = dsquant.load_model(tmp_path)
    assert len(packed_bytes(model)) == 2
    assert_identical(decoded_twin(model).state_dict(), expected)


def without(key):
    return lambda tensors: tensors.pop(key)


def changed(key, change):
    return lambda tensors: tensors.update({key: change(tensors[key]).clone()})


def group(**weights):
    return {"config_groups": {"group_0": {"weights": {"num_bits": 4, "group_size": 32} | weights}}}


STATE = f"{Q}.weight.quant_state.bitsandbytes__nf4"
REFUSED = [
    ("awq", None, {"quant_method": "hqq"}, "quantized by hqq"),
    ("awq", None, {"version": "GEMV"}, "version 'gemv'"),
    ("awq", None, {"group_size": 64}, "scales has the shape"),
    ("awq", None, {"group_size": "32"}, "group_size is '32'"),
    ("awq", None, {"quant_method": "gptq"}, "not sound gptq"),
    ("awq", None, {"quant_method": "fp8"}, "no tensor is stored as fp8"),
    ("gptq", None, {"bits": 3}, "bits 3"),
    ("gptq", None, {"rotation": "hadamard"}, "rotation 'hadamard'"),
    ("gptq", None, {"bits": 8}, "qzeros has the shape"),
    ("gptq", None, {"group_size": -1}, "groups for"),
    ("gptq", None, {"checkpoint_format": "marlin"}, "checkpoint_format 'marlin'"),
    ("gptq", without(f"{EXPERT}.w1.qzeros"), {}, "w1.qzeros is missing"),
    ("gptq", changed(f"{Q}.qweight", torch.Tensor.float), {}, "qweight is torch.float32"),
    ("gptq", changed(f"{Q}.bias", lambda bias: bias + 1), {}, "q_proj.bias, for which"),
    ("gptq-act-order", without(f"{EXPERT}.w2.g_idx"), {}, "g_idx is missing"),
    ("nf4", None, {"load_in_8bit": True}, "load_in_8bit"),
    ("nf4", changed(STATE, lambda text: text[:-2]), {}, "is not the state of a matrix"),
    ("nf4", changed(f"{Q}.weight", lambda codes: codes[1:]), {}, "has not the size"),
    ("nf4", without(STATE), {}, "q_proj.weight has the shape"),
    ("nf4-double", without(f"{Q}.weight.nested_absmax"), {}, "nested_absmax is missing"),
    ("w4a16", None, {"format": "marlin-24"}, "the format 'marlin-24'"),
    ("w4a16", None, {"transform_config": {"config_groups": {}}}, "a transform_config"),
    ("w4a16", None, {"sparsity_config": {"format": "sparse-bitmask"}}, "'sparse-bitmask'"),
    ("w4a16", None, {"config_groups": None}, "cannot be read"),
    ("w4a16", None, group(num_bits=3), "num_bits 3"),
    ("w4a16", None, group(group_size=16), "fits 0 of the config_groups"),
    ("w4a16", without(f"{Q}.weight_scale"), {}, "lacks model.layers.0.self_attn.q_proj.weight"),
    ("w4a16-asymmetric", without(f"{Q}.weight_zero_point"), {}, "weight_zero_point is missing"),
    ("w4a16-act-order", without(f"{Q}.weight_g_idx"), {}, "weight_g_idx is missing"),
    ("nvfp4", without(f"{Q}.weight_global_scale"), {}, "weight_global_scale is missing"),
    ("fp8", without(f"{Q}.weight_scale_inv"), {}, "q_proj.weight is .*float8"),
    ("fp8", without(f"{EXPERT}.w2.weight_scale_inv"), {}, "w2.weight is .*float8"),
    ("fp8", None, {"weight_block_size": [128, 128]}, "weight_scale_inv has the shape"),
    ("gpt-oss", without("model.layers.0.mlp.experts.down_proj_scales"), {}, "scales is missing"),
]


@pytest.mark.parametrize(("name", "change", "settings", "message"), REFUSED)
def test_a_refusal_comes_before_any_weight_is_read(
    name, change, settings, message, tmp_path, monkeypatch
):
    read, keys = Files.read, []
    monkeypatch.setattr(Files, "read", lambda files, key: keys.append(key) or read(files, key))
    with pytest.raises(DSQuantError, match=message):
        dsquant.load_model(write(name, tmp_path, change, **settings))
    assert all(key.endswith(("__nf4", "_shape", ".bias")) for key in keys)


@pytest.mark.parametrize(
    ("name", "change", "settings", "message"),
    [
        ("gptq", None, {"checkpoint_format": "gptq_v2"}, "may name the wrong version"),
        ("gptq", None, {"checkpoint_format": "gptq_v2", "dynamic": {"-:.*x": {}}}, "wrong version"),
        ("gptq-act-order", None, {"desc_act": False}, "desc_act is not set"),
        ("gptq", changed(f"{Q}.g_idx", torch.zeros_like), {}, "does not put 32 columns"),
        (
            "awq",
            changed(f"{Q}.scales", lambda scales: scales / 0),
            {},
            "q_proj.weight in .* damaged",
        ),
    ],
)
def test_values_that_contradict_the_config_are_refused(name, change, settings, message, tmp_path):
    with pytest.raises(DSQuantError, match=message):
        dsquant.load_model(write(name, tmp_path, change, **settings))


def test_a_conv1d_is_not_read_transposed(tmp_path):
    tiny("gpt2").save_pretrained(tmp_path)
    tensors, layer = (
        safetensors.torch.load_file(tmp_path / "model.safetensors"),
        "transformer.h.0.attn.c_proj",
    )
    tensors = {key: value.clone() for key, value in tensors.items() if key != f"{layer}.weight"}
    tensors |= {
        k.replace(Q, layer): v.contiguous()
        for k, v in case("awq")["tensors"].items()
        if k.startswith(Q)
    }
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(
        json.dumps(config | {"quantization_config": case("awq")["config"]})
    )
    with pytest.raises(DSQuantError, match="Conv1D"):
        dsquant.load_model(tmp_path)

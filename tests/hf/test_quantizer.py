"""`DSQuantConfig` under from_pretrained and save_pretrained. The oracle is `quantize_weights`."""

import copy
import json
import pickle
import shutil
import subprocess
import sys

import peft
import pytest
import safetensors.torch
import torch
import transformers

import dsquant
from dsquant import DSQuantConfig, QuantizedWeight
from dsquant.errors import CheckpointError, ConfigError, UnsupportedError
from tests.hf.support import FAMILIES, TOKENS, logits, tiny
from tests.support import ROOT

pytestmark = pytest.mark.transformers_versions
if transformers.__version__.startswith("4."):
    pytest.skip("needs transformers 5.1", allow_module_level=True)

CAUSAL = transformers.AutoModelForCausalLM


def packed(model):
    named = model.named_parameters(remove_duplicate=False)
    return {name: p.packing for name, p in named if isinstance(p, QuantizedWeight)}


def assert_same(model, expected):
    assert packed(model) == packed(expected) != {}
    assert torch.equal(logits(model), logits(expected))
    assert not any(model.get_parameter(name).requires_grad for name in packed(model))


@pytest.fixture
def llama(tmp_path):
    tiny("llama").save_pretrained(tmp_path / "llama")
    return CAUSAL.from_pretrained(tmp_path / "llama", quantization_config=DSQuantConfig())


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *((family, {}) for family in FAMILIES),
        ("tied", {"format": "nf4", "include": "*"}),
        ("llama", {"format": "int8", "group_size": 32, "exclude": ["mlp"], "symmetric": True}),
        ("mixtral", {"format": "mxfp4"}),
    ],
)
def test_a_model_loads_quantized_and_comes_back_from_save_pretrained(tmp_path, family, settings):
    plain = tiny(family)
    plain.save_pretrained(tmp_path / "plain")
    kind, expected = type(plain), dsquant.quantize_weights(plain, **settings)
    model = kind.from_pretrained(tmp_path / "plain", quantization_config=DSQuantConfig(**settings))
    assert_same(model, expected)
    model.save_pretrained(tmp_path / "saved", max_shard_size="30kB")
    assert_same(model, expected)
    again = kind.from_pretrained(tmp_path / "saved")
    assert_same(again, expected)
    assert len(list(again.parameters())) == len(list(expected.parameters()))  # ties
    assert_same(dsquant.load_model(tmp_path / "saved"), expected)
    dsquant.save_model(again, tmp_path / "ours")
    assert_same(dsquant.load_model(tmp_path / "ours"), expected)
    config = DSQuantConfig(**settings)
    assert_same(dsquant.load_model(tmp_path / "plain", quantization_config=config), expected)


def test_the_stored_format_of_version_1_opens_both_ways():
    folder = ROOT / "tests/fixtures/pretrained_v1"
    expected = torch.tensor(json.loads((folder / "expected_logits.json").read_text()))
    for model in (CAUSAL.from_pretrained(folder), dsquant.load_model(folder)):
        assert len(packed(model)) == 7
        torch.testing.assert_close(logits(model)[0, -1], expected)


def test_a_saved_folder_takes_another_dtype_class_or_head(llama, tmp_path):
    llama.save_pretrained(tmp_path)
    half = CAUSAL.from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert {p.dtype for p in half.parameters()} == {torch.bfloat16}
    assert packed(half) == packed(llama)
    bare = transformers.AutoModel.from_pretrained(tmp_path)
    assert torch.equal(bare(TOKENS)[0], llama.model(TOKENS)[0])
    scorer = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path, num_labels=1)
    assert packed(scorer) == packed(llama)
    assert scorer.score.weight.requires_grad


def test_a_changed_byte_is_refused(llama, tmp_path):
    llama.save_pretrained(tmp_path)
    path, name = tmp_path / "model.safetensors", "model.layers.0.mlp.up_proj.weight"
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata()
    tensors = {key: each.clone() for key, each in safetensors.torch.load_file(path).items()}
    tensors[name][5] ^= 1
    safetensors.torch.save_file(tensors, path, metadata)
    for load in (CAUSAL.from_pretrained, dsquant.load_model):
        with pytest.raises(CheckpointError, match=f"{name}.* has changed"):
            load(tmp_path)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_folder_opens_after_a_bare_import_and_is_refused_without(llama, tmp_path):
    llama.save_pretrained(tmp_path)
    load = f"import transformers as t; t.AutoModelForCausalLM.from_pretrained({str(tmp_path)!r})"
    for first, status in (("import dsquant", 0), ("pass", 1)):
        done = subprocess.run([sys.executable, "-c", f"{first}; {load}"], capture_output=True)
        assert done.returncode == status, done.stderr
    assert b"mismatch" in done.stderr.lower()


@pytest.mark.parametrize("targets", ["all-linear", ["q_proj"]])
def test_a_merged_model_is_saved_as_it_is_now(llama, tmp_path, targets):
    lora = peft.LoraConfig(target_modules=targets, init_lora_weights=False)
    merged = peft.get_peft_model(llama, lora).merge_and_unload()
    merged.save_pretrained(tmp_path)
    described = json.loads((tmp_path / "config.json").read_text())
    assert ("quantization_config" in described) == (targets != "all-linear")
    again = CAUSAL.from_pretrained(tmp_path)
    assert packed(again) == packed(merged)
    assert torch.equal(logits(again), logits(merged))


def test_adapters_of_transformers_own_save_and_load(llama, tmp_path):
    llama.add_adapter(peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    llama.save_pretrained(tmp_path / "adapter")
    again = CAUSAL.from_pretrained(tmp_path / "adapter", quantization_config=DSQuantConfig())
    assert_same(again, llama.eval())


def test_dequantize_gives_an_ordinary_model(tmp_path):
    tiny("mixtral").save_pretrained(tmp_path / "plain")
    model = CAUSAL.from_pretrained(tmp_path / "plain", quantization_config=DSQuantConfig())
    before = logits(model)
    model.save_pretrained(tmp_path / "packed")
    model.dequantize().save_pretrained(tmp_path / "decoded")
    assert not packed(model)
    assert not model.is_loaded_in_8bit
    stored = (tmp_path / name / "model.safetensors" for name in ("plain", "decoded"))
    first, second = (safetensors.torch.load_file(path).keys() for path in stored)
    assert first == second
    torch.testing.assert_close(logits(CAUSAL.from_pretrained(tmp_path / "decoded")), before)


def test_the_model_can_be_copied_counted_and_resized(llama):
    assert_same(copy.deepcopy(llama), llama)
    assert pickle.loads(pickle.dumps(llama.config)).quantization_config.format == "int4"
    assert llama.num_parameters() == tiny("llama").num_parameters()
    llama.resize_token_embeddings(60)
    assert logits(llama).shape[-1] == 60


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"load_in_4bit": True}, "load_in_4bit is for bitsandbytes"),
        ({"format": "int5"}, "int5"),
        ({"groupsize": 32}, "group_size"),
        ({"observer": "best"}, "observer"),
    ],
)
def test_a_wrong_setting_is_refused_at_once(settings, message):
    with pytest.raises(ConfigError, match=message):
        DSQuantConfig(**settings)


def test_what_cannot_be_loaded_is_named(tmp_path):
    model = tiny("llama")
    model.save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match="q_proj: group_size=48"):
        CAUSAL.from_pretrained(tmp_path, quantization_config=DSQuantConfig(group_size=48))
    on_disk = {"model": "disk", "lm_head": "cpu"}
    with pytest.raises(UnsupportedError, match="on the disk"):
        CAUSAL.from_pretrained(tmp_path, quantization_config=DSQuantConfig(), device_map=on_disk)
    shutil.rmtree(tmp_path)
    model.model.layers[0].mlp.up_proj.weight.data[0, 0] = torch.nan
    model.save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="conversion"):
        CAUSAL.from_pretrained(tmp_path, quantization_config=DSQuantConfig())


def test_what_a_model_keeps_in_float32_computes_in_it(tmp_path):
    tiny("t5").save_pretrained(tmp_path / "plain")
    kind, half = transformers.T5ForConditionalGeneration, {"dtype": torch.float16}
    expected = dsquant.load_model(tmp_path / "plain", **half)
    model = kind.from_pretrained(tmp_path / "plain", quantization_config=DSQuantConfig(), **half)
    model.save_pretrained(tmp_path / "saved")
    for each in (model, kind.from_pretrained(tmp_path / "saved")):
        assert each.encoder.block[0].layer[1].DenseReluDense.wo.weight.dtype == torch.float32
        assert_same(each, expected)


@pytest.mark.skipif(not hasattr(transformers, "Qwen3_5Config"), reason="needs Qwen3.5")
def test_a_saved_vision_language_model_opens_as_its_language_model(tmp_path):
    text = tiny("llama").config.to_dict()
    text = {key: text[key] for key in text if key.endswith(("_size", "_heads", "_layers"))}
    vision = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2}
    config = transformers.Qwen3_5Config(
        text_config=text | {"layer_types": ["full_attention"]},
        vision_config=vision | {"out_hidden_size": 64, "patch_size": 2},
    )
    kind = transformers.Qwen3_5ForConditionalGeneration
    kind(config).save_pretrained(tmp_path / "plain")
    whole = kind.from_pretrained(tmp_path / "plain", quantization_config=DSQuantConfig())
    whole.save_pretrained(tmp_path / "saved")
    expected = CAUSAL.from_pretrained(tmp_path / "plain", quantization_config=DSQuantConfig())
    assert_same(CAUSAL.from_pretrained(tmp_path / "saved"), expected)
    assert_same(dsquant.load_model(tmp_path / "saved", model_class=CAUSAL), expected)

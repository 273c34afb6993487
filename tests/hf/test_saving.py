import json
import os

import peft
import pytest
import torch
import transformers

from dsquant import DSQuantError, QuantizedWeight, load_model, quantize_weights, save_model
from dsquant.hf import saving
from dsquant.weights.layers import flatten_weights
from tests.hf.support import FAMILIES, TOKENS, logits, tiny
from tests.nvme import file_size_limit
from tests.support import ROOT, assert_identical


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


EVERY_LAYER = {"format": "int8", "include": "*", "symmetric": True, "group_size": 32}


@pytest.mark.parametrize(
    ("family", "settings"), [("tied", {}), *((family, EVERY_LAYER) for family in FAMILIES)]
)
def test_what_was_saved_loads_bit_for_bit(tmp_path, monkeypatch, family, settings):
    monkeypatch.setattr(saving, "_SHARD_BYTES", 20_000)
    model = quantize_weights(tiny(family), **settings)
    save_model(model, tmp_path / "new/folder")
    assert len(list(tmp_path.glob("new/folder/*.safetensors"))) > 1
    for again in ({}, settings):
        loaded = load_model(tmp_path / "new/folder", **again)
        assert_identical(logits(loaded), logits(model))
        kinds = [{name: type(p) for name, p in m.named_parameters()} for m in (model, loaded)]
        assert kinds[0] == kinds[1]


def test_dtypes_are_kept_unless_another_is_asked_for(tmp_path):
    model = quantize_weights(tiny("gpt2").bfloat16())
    model.transformer.ln_f.float()
    model.generation_config.max_new_tokens = 3
    flatten_weights(model, torch.bfloat16)  # as DeepSpeed leaves it
    save_model(model, tmp_path)
    loaded, wider = load_model(tmp_path), load_model(tmp_path, dtype=torch.float32)
    assert loaded.generation_config.max_new_tokens == 3
    assert_identical(loaded.transformer.ln_f.weight, model.transformer.ln_f.weight)
    assert_identical(logits(loaded.bfloat16()), logits(model.bfloat16()))
    assert_identical(logits(wider), logits(model.float()))


def test_transformers_opens_an_unquantized_save_and_refuses_a_packed_one(tmp_path):
    model = tiny("mixtral")
    save_model(model, tmp_path / "plain")
    for load in (transformers.AutoModelForCausalLM.from_pretrained, load_model):
        assert_identical(logits(load(tmp_path / "plain")), logits(model))
    save_model(quantize_weights(model), tmp_path / "packed")
    assert_identical(logits(load_model(tmp_path / "plain", "int4")), logits(model))
    with pytest.raises(OSError, match="no file named"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "packed")


def test_a_packed_weight_is_never_quantized_again(tmp_path):
    save_model(quantize_weights(tiny("llama"), group_size=32), tmp_path)
    for settings, message in [
        ({"format": "int8"}, "saved with format int4, not int8"),
        ({"group_size": 64}, "group_size 32, not 64"),
        ({"symmetric": True}, "symmetric False"),
        ({"exclude": "up_proj"}, "up_proj was saved as int4, so it cannot be excluded"),
        ({"calibration": [TOKENS]}, "quantized already"),
    ]:
        with pytest.raises(DSQuantError, match=message):
            load_model(tmp_path, **settings)
    assert isinstance(load_model(tmp_path, include="*").lm_head.weight, QuantizedWeight)


def test_a_failed_save_leaves_the_last_and_a_good_one_replaces_it(tmp_path, monkeypatch):
    first, second = quantize_weights(tiny("llama")), quantize_weights(tiny("llama"), "int8")
    (tmp_path / "tokenizer.json").write_text("{}")
    save_model(first, tmp_path)
    before = contents(tmp_path)
    with file_size_limit(9000), pytest.raises(DSQuantError, match=f"cannot write {tmp_path}"):
        save_model(second, tmp_path)
    assert contents(tmp_path) == before

    fsync, outcomes = os.fsync, []

    def as_if_killed(descriptor):
        fsync(descriptor)
        found = logits(load_model(tmp_path))
        outcomes.append([torch.equal(found, logits(each)) for each in (first, second)].index(True))

    monkeypatch.setattr(os, "fsync", as_if_killed)
    save_model(second, tmp_path)
    assert outcomes == [0] * (len(outcomes) - 1) + [1]
    assert contents(tmp_path).keys() ^ before.keys() == {
        f"weights-{save}-00001.safetensors" for save in (1, 2)
    }
    assert len({file.stat().st_mode for file in tmp_path.iterdir()}) == 1


def test_another_model_is_never_overwritten(tmp_path):
    tiny("llama").save_pretrained(tmp_path / "source")
    save_model(quantize_weights(tiny("gpt2")), tmp_path / "other")
    for folder in (tmp_path / "source", tmp_path / "other"):
        before = contents(folder)
        with pytest.raises(DSQuantError, match="holds another model"):
            save_model(load_model(tmp_path / "source"), folder)
        assert contents(folder) == before


def test_what_could_not_be_loaded_again_is_not_saved(tmp_path):
    adapted = peft.get_peft_model(quantize_weights(tiny("llama")), peft.LoraConfig())
    tied, resized = tiny("llama"), tiny("llama")
    tied.lm_head.weight = tied.model.embed_tokens.weight
    resized.lm_head = torch.nn.Linear(64, 3, bias=False)
    for model, message in [
        (tied, "tying lm_head.weight to model.embed_tokens.weight"),
        (resized, "the shape of lm_head.weight"),
        (adapted, "not a PeftModel"),
        (adapted.get_base_model(), "Adapters must be unloaded"),
        (tiny("llama").to("meta"), "embed_tokens.weight is sharded or offloaded"),
    ]:
        with pytest.raises(DSQuantError, match=message):
            save_model(model, tmp_path)
    assert not contents(tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(DSQuantError, match=f"cannot write {tmp_path}/file/model"):
        save_model(tiny("llama"), tmp_path / "file/model")


def test_damage_to_a_saved_model_is_named(tmp_path):
    save_model(quantize_weights(tiny("llama")), tmp_path)
    index, (shard,) = tmp_path / "dsquant.index.json", tmp_path.glob("*.safetensors")

    def edited(change):
        fields = json.loads(index.read_text())
        change(fields["dsquant"])
        return json.dumps(fields).encode()

    name = "model.layers.0.mlp.up_proj.weight"
    for path, data, message in [
        (shard, shard.read_bytes()[:-4] + b"flip", f"codes in {shard} has changed"),
        (index, edited(lambda ours: ours.update(version=2)), "newer format"),
        (index, edited(lambda ours: ours["packed"].pop(name)), f"lacks {name}"),
        (index, edited(lambda ours: ours["packed"][name].update(group_size=32)), "needs the parts"),
        (index, edited(lambda ours: ours["packed"][name].update(format="x")), "cannot be read"),
    ]:
        intact = path.read_bytes()
        path.write_bytes(data)
        with pytest.raises(DSQuantError, match=message):
            load_model(tmp_path)
        path.write_bytes(intact)


def test_a_model_saved_in_version_1_opens():
    folder = ROOT / "tests/fixtures/model_v1"
    expected = json.loads((folder / "expected_logits.json").read_text())
    model = load_model(folder)
    assert isinstance(model.lm_head.weight, QuantizedWeight)
    torch.testing.assert_close(logits(model)[0, -1], torch.tensor(expected))

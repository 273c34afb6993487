"""load_model, against from_pretrained followed by quantize_weights."""

import ctypes
import json
import platform
import weakref

import pytest
import torch
import transformers

from dsquant import DSQuantError, QuantizedWeight, load_model, quantize_weights
from dsquant.hf.files import Files
from dsquant.observers import MSEObserver
from tests.hf.support import FAMILIES, TOKENS, logits, rewrite, tiny
from tests.support import assert_identical

UP = "model.layers.0.mlp.up_proj.weight"


@pytest.fixture
def folder(tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    return tmp_path


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def described(model):
    tensors = (*model.named_parameters(), *model.named_buffers())
    return {name: (type(value), value.dtype, value.requires_grad) for name, value in tensors}


@pytest.mark.parametrize("family", FAMILIES)
def test_it_equals_loading_and_then_quantizing(tmp_path, family):
    model = tiny(family)
    model.save_pretrained(tmp_path, max_shard_size="40KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert_identical(logits(load_model(tmp_path, None)), logits(model))
    for dtype, settings in [
        (None, {}),
        (torch.bfloat16, {"format": "int8", "group_size": 32, "include": "*", "symmetric": True}),
        (torch.float16, {"observer": MSEObserver.with_args(steps=4)}),
    ]:
        whole = type(model).from_pretrained(tmp_path, dtype=dtype)
        quantize_weights(whole, **settings)
        ours = load_model(str(tmp_path), dtype=dtype, **settings)
        assert (type(ours), ours.training) == (type(whole), False)
        assert described(ours) == described(whole)
        assert_identical(logits(ours), logits(whole))


def test_old_checkpoints_lack_the_prefix_and_have_other_names(tmp_path):
    gpt2, bert = tiny("gpt2"), tiny("bert")
    gpt2.save_pretrained(tmp_path / "gpt2")
    masks = {"h.0.attn.bias": torch.ones(1, 1, 4, 4), "h.0.attn.masked_bias": torch.tensor(-1e4)}
    rewrite(
        tmp_path / "gpt2",
        lambda old: {key.removeprefix("transformer."): value for key, value in old.items()} | masks,
    )
    bert.save_pretrained(tmp_path / "bert")
    rewrite(
        tmp_path / "bert",
        lambda old: {key.replace("Norm.weight", "Norm.gamma"): v for key, v in old.items()},
    )
    assert_identical(logits(load_model(tmp_path / "gpt2", None)), logits(gpt2))
    assert_identical(logits(load_model(tmp_path / "bert", None)), logits(bert))
    base = load_model(tmp_path / "gpt2", None, model_class=transformers.AutoModel)
    assert_identical(base.state_dict(), gpt2.transformer.state_dict())


def test_a_tie_holds_unless_the_files_say_otherwise(tmp_path):
    embedding = "model.embed_tokens.weight"
    for change, tied in [
        (lambda old: old | {"lm_head.weight": old[embedding].clone()}, True),
        (lambda old: {"lm_head.weight": old.pop(embedding), **old}, True),
        (lambda old: old | {"lm_head.weight": -old[embedding]}, False),
    ]:
        tiny("tied").save_pretrained(tmp_path)
        rewrite(tmp_path, change)
        model = load_model(tmp_path, include="*")
        assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied
        oracle = transformers.LlamaForCausalLM.from_pretrained(tmp_path)
        assert_identical(logits(model), logits(quantize_weights(oracle, include="*")))


def test_the_generation_config_and_the_stored_dtype_come_along(tmp_path):
    model = tiny("llama").bfloat16()
    model.generation_config.max_new_tokens, model.generation_config.eos_token_id = 3, None
    model.save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", dtype=None)
    loaded = load_model(tmp_path)
    assert loaded.dtype == torch.bfloat16
    assert loaded.generate(TOKENS).shape == (2, 15)


def test_each_tensor_is_placed_and_gone_before_the_next_is_read(folder, monkeypatch):
    read, alive, placed = Files.read, [], []

    def watched(self, key):
        assert not any(storage() for storage in alive)
        tensor = read(self, key)
        alive.append(weakref.ref(tensor.untyped_storage()))
        return tensor

    def place(model, name, parameter):
        placed.append((name, isinstance(parameter, QuantizedWeight)))
        assert sum(not each.is_meta for each in model.parameters()) == len(placed)
        if type(parameter) is torch.nn.Parameter:
            parameter.data = torch.empty(0)

    monkeypatch.setattr(Files, "read", watched)
    model = load_model(folder, place=place)
    assert placed == [(name, "proj" in name) for name, _ in model.named_parameters()]
    assert len(alive) == len(placed)


def test_calibration_comes_near_that_of_the_unquantized_model(tmp_path):
    model = tiny("llama")
    for name, parameter in model.named_parameters():
        if "layernorm" in name:
            parameter.data *= torch.randn(64).exp()
    model.save_pretrained(tmp_path)
    exact = logits(model)

    def error(quantized):
        return (logits(quantized) - exact).square().mean()

    ours = error(load_model(tmp_path, calibration=iter([TOKENS]), exclude=iter(["o_proj"])))
    assert ours < 0.7 * error(load_model(tmp_path, exclude="o_proj"))
    assert ours < 1.2 * error(quantize_weights(model, calibration=[TOKENS], exclude="o_proj"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda old: {key: old[key] for key in old if key != UP}, f"lacks {UP}$"),
        (lambda old: {"extra": old.pop(UP), **old}, f"lacks {UP}, and holds extra"),
        (lambda old: old | {"extra": torch.ones(1)}, "holds extra, for which LlamaForCausalLM"),
        (lambda old: old | {UP: old[UP][1:].clone()}, rf"{UP} has the shape \(127, 64\)"),
        (lambda old: old | {UP: old[UP].to(torch.float8_e4m3fn)}, f"{UP} is torch.float8"),
        (lambda old: old | {UP: old[UP] / 0}, "up_proj: .*not finite"),
        (lambda old: old | {"model.norm.weight": torch.full((64,), 1e5)}, "norm.weight has values"),
        (lambda old: old | {UP.removeprefix("model."): old[UP].clone()}, f"{UP} twice"),
    ],
)
def test_a_wrong_tensor_is_named(folder, change, message):
    rewrite(folder, change)
    with pytest.raises(DSQuantError, match=message):
        load_model(folder, dtype=torch.float16)


def test_without_strict_a_spare_tensor_is_only_announced(folder, caplog):
    rewrite(folder, lambda old: old | {"extra": torch.ones(1)})
    assert_identical(logits(load_model(folder, None, strict=False)), logits(tiny("llama")))
    assert "holds extra" in caplog.text


def test_a_missing_expert_is_named(tmp_path):
    tiny("mixtral").save_pretrained(tmp_path)
    rewrite(tmp_path, lambda old: {key: old[key] for key in old if "experts.3.w1" not in key})
    with pytest.raises(DSQuantError, match="experts.gate_up_proj"):
        load_model(tmp_path)


def test_a_damaged_file_is_named(tmp_path):
    tiny("llama").save_pretrained(tmp_path, max_shard_size="40KB")
    index = tmp_path / "model.safetensors.index.json"
    homes = json.loads(index.read_text())["weight_map"]
    shard, config = tmp_path / homes[UP], tmp_path / "config.json"
    for path, damage, message in [
        (shard, lambda data: data[:-9], f" is cut short in {UP}, at"),
        (shard, lambda data: data[:20], " is not a whole safetensors file"),
        (shard, lambda data: b"", " is not a whole safetensors file"),
        (shard, None, " is missing"),
        (shard, lambda _: (tmp_path / homes["lm_head.weight"]).read_bytes(), f" lacks {UP}"),
        (index, lambda data: data[:50], ": "),
        (index, lambda _: b"[]", ": "),
        (index, lambda data: data.replace(b'"model-', b'"../model-'), " names .* outside"),
        (config, lambda data: data[:50], ": "),
        (config, None, " is missing"),
        (tmp_path / "generation_config.json", lambda data: data[:9], ": "),
    ]:
        intact = path.read_bytes()
        path.unlink()
        if damage:
            path.write_bytes(damage(intact))
        with pytest.raises(DSQuantError, match=f"{path}{message}"):
            load_model(tmp_path)
        path.write_bytes(intact)


def test_neither_pickles_nor_a_folders_code_are_loaded(folder):
    (folder / "custom.py").write_text("raise SystemExit('this ran')")
    auto_map = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    edit_json(folder / "config.json", auto_map=auto_map, architectures=["Model"])
    assert type(load_model(folder)) is transformers.LlamaForCausalLM
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(DSQuantError, match="Only safetensors"):
        load_model(folder)
    edit_json(folder / "config.json", model_type="custom")
    with pytest.raises(DSQuantError, match="remote code"):
        load_model(folder)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"format": "int3"}, "unknown format"),
        ({"group_size": 48}, "q_proj: group_size=48"),
        ({"symetric": True}, "Did you mean 'symmetric'"),
        ({"format": None, "group_size": 32}, "quantizes nothing"),
        ({"dtype": "bf16"}, "torch.float32"),
        ({"model_class": dict}, "class of transformers"),
    ],
)
def test_wrong_settings_are_refused_before_a_tensor_is_read(folder, monkeypatch, settings, message):
    monkeypatch.setattr(Files, "read", None)
    with pytest.raises(DSQuantError, match=message):
        load_model(folder, **settings)


def test_what_is_not_a_plain_model_is_named(folder):
    with pytest.raises(DSQuantError, match="absent': it is not a folder$"):
        load_model(folder / "absent")
    edit_json(folder / "config.json", quantization_config={"quant_method": "gptq"})
    with pytest.raises(DSQuantError, match="is gptq with bits None"):
        load_model(folder)


def mapped_bytes():
    """What glibc has mapped for single blocks: the fifth field of `mallinfo2`."""
    report = ctypes.CDLL(None).mallinfo2
    report.restype = type(
        "Info", (ctypes.Structure,), {"_fields_": [("all", ctypes.c_size_t * 10)]}
    )
    return report().all[4]


def is_threshold_adaptive(folder):
    """glibc raises it when a mapped block is freed, unless anything has called `mallopt`."""
    load_model(folder)
    before, mapped = mapped_bytes(), []
    for size in (31 * 2**20, 30 * 2**20):
        block = torch.empty(size, dtype=torch.uint8)
        mapped.append(mapped_bytes() - before >= size)
        del block
    return mapped


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the allocator is another")
def test_the_allocators_settings_are_left_alone(ranks, tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    ranks(1).stop()  # an earlier test may have raised the threshold
    assert ranks(1).run(is_threshold_adaptive, tmp_path) == [[True, False]]

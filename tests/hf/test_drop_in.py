"""What scripts for bitsandbytes do with a quantized model."""

import copy
import logging

import accelerate
import peft
import pytest
import torch
import transformers
from torch import nn
from torch.optim import swa_utils

import dsquant
from dsquant import QuantizedWeight
from dsquant.errors import CheckpointError, ConfigError, UnsupportedError
from tests.hf.support import TOKENS, logits, rewrite, tiny
from tests.hf.test_quantizer import packed

CLASSIFIER = transformers.AutoModelForSequenceClassification
WAYS = {
    "from_pretrained": lambda folder, kind, **more: kind.from_pretrained(
        folder, quantization_config=dsquant.DSQuantConfig(), **more
    ),
    "load_model": lambda folder, kind, **more: dsquant.load_model(folder, model_class=kind, **more),
    "quantize_weights": lambda folder, kind, **more: dsquant.quantize_weights(
        kind.from_pretrained(folder, **more)
    ),
}


@pytest.fixture(params=WAYS)
def load(request, tmp_path):
    def loaded(family="llama", kind=transformers.AutoModelForCausalLM, **more):
        tiny(family, pad_token_id=0, decoder_start_token_id=0).save_pretrained(tmp_path / family)
        return WAYS[request.param](tmp_path / family, kind, **more)

    return loaded


@pytest.mark.parametrize("reentrant", [False, True])
def test_preparing_for_kbit_training_checkpoints_and_changes_no_gradient(load, reentrant):
    def gradients(checkpointing):
        model = peft.prepare_model_for_kbit_training(
            load(dtype=torch.bfloat16), checkpointing, {"use_reentrant": reentrant}
        )
        assert model.is_gradient_checkpointing == checkpointing
        assert len(packed(model)) == 7
        model = peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False)).train()
        model(input_ids=TOKENS, labels=TOKENS).loss.backward()
        return [p.grad for p in model.parameters() if p.requires_grad]

    torch.testing.assert_close(gradients(True), gradients(False), rtol=0, atol=0)


def test_the_footprint_is_that_of_the_stored_bytes(load):
    model = load()
    tensors = [*model.parameters(), *model.buffers()]
    parts = [part for each in tensors for part in getattr(each, "parts", {"": each}).values()]
    assert model.get_memory_footprint() == sum(part.nbytes for part in parts)


@pytest.mark.parametrize("family", ["llama", "bert", "t5"])
def test_a_new_head_stays_in_floats_and_trains(load, family):
    model = load(family, CLASSIFIER, num_labels=3)
    assert not [name for name in packed(model) if "score" in name or "classif" in name]
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS"))
    optimizer = dsquant.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-2)
    tokens, losses = TOKENS.clamp(min=2).index_fill(1, torch.tensor([11]), 1), []
    for _ in range(8):
        optimizer.zero_grad()
        losses.append(model(input_ids=tokens, labels=torch.tensor([0, 2])).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.7 * losses[0]


def test_load_model_names_and_initializes_the_head_alone(tmp_path, caplog):
    plain = tiny("bert")
    plain.save_pretrained(tmp_path)
    with caplog.at_level(logging.INFO, "dsquant"):
        model = dsquant.load_model(tmp_path, None, model_class=CLASSIFIER, num_labels=40)
    assert "bert.pooler.dense.weight, classifier.bias, classifier.weight start at" in caplog.text
    assert model.classifier.weight.std().item() == pytest.approx(0.02, rel=0.1)
    assert not model.classifier.bias.any()
    assert torch.equal(model.bert(TOKENS)[0], plain.bert(TOKENS)[0])

    rewrite(tmp_path, lambda tensors: {k: v for k, v in tensors.items() if "query.w" not in k})
    with pytest.raises(CheckpointError, match="lacks bert.encoder.layer.0.attention.self.query"):
        dsquant.load_model(tmp_path, model_class=CLASSIFIER)


def test_a_classifiers_own_head_is_replaced_only_on_request(tmp_path):
    CLASSIFIER.from_config(tiny("llama").config).save_pretrained(tmp_path)
    with pytest.raises(CheckpointError, match="score.weight has .*ignore_mismatched_sizes"):
        dsquant.load_model(tmp_path, num_labels=5)
    model = dsquant.load_model(tmp_path, num_labels=5, ignore_mismatched_sizes=True)
    assert model.score.weight.shape == (5, 64)
    rewrite(tmp_path, lambda tensors: {k: v for k, v in tensors.items() if "score" not in k})
    with pytest.raises(CheckpointError, match="lacks score.weight"):
        dsquant.load_model(tmp_path)


def test_load_model_takes_the_usual_keywords(tmp_path):
    tiny("llama").save_pretrained(tmp_path / "sub")
    model = dsquant.load_model(
        tmp_path,
        subfolder="sub",
        attn_implementation="eager",
        torch_dtype="bfloat16",
        device_map={"": "cpu"},
        use_cache=False,
        id2label={0: "a", 1: "b", 2: "c"},
        num_labels=3,
        symmetric=True,
        trust_remote_code=True,
        token=False,
    )
    config = model.config
    assert (config._attn_implementation, config.use_cache, config.id2label[2]) == (
        "eager",
        False,
        "c",
    )
    assert {(each.dtype, each.symmetric) for each in packed(model).values()} == {
        (torch.bfloat16, True)
    }
    config.attention_dropout = 0.25
    assert dsquant.load_model(tmp_path / "sub", config=config).config.attention_dropout == 0.25
    for wrong, message in (
        ({"device_map": "auto"}, "one device"),
        ({"num_lables": 2}, "num_lables"),
    ):
        with pytest.raises(ConfigError, match=message):
            dsquant.load_model(tmp_path / "sub", **wrong)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("width", "group_size"), [(4304, 16), (96, 32), (100, None)])
def test_a_default_load_fits_the_groups_to_each_width(tmp_path, caplog, way, width, group_size):
    tiny("llama", intermediate_size=width).save_pretrained(tmp_path)
    with caplog.at_level(logging.INFO, "dsquant"):
        model = WAYS[way](tmp_path, transformers.AutoModelForCausalLM)
    sizes = {name.split(".")[-2]: each.group_size for name, each in packed(model).items()}
    assert (sizes["up_proj"], sizes.get("down_proj")) == (64, group_size)
    assert ("stay unquantized, such as model.layers.0.mlp.down" in caplog.text) == (not group_size)
    dsquant.save_model(model, tmp_path / "saved")
    assert packed(dsquant.load_model(tmp_path / "saved", "int4")) == packed(model)
    for stated in ({"group_size": 64}, *([] if group_size else [{"include": "mlp"}])):
        with pytest.raises(ConfigError, match="down_proj: group_size=.* does not divide"):
            dsquant.load_model(tmp_path, **stated)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("init", ["olora", "pissa"])
def test_an_initializer_leaves_its_residual_quantized(family, init):
    model = dsquant.quantize_weights(tiny(family), "int8")
    twin, packings = dsquant.dequantize_weights(copy.deepcopy(model)), packed(model)
    lora = peft.LoraConfig(init_lora_weights=init, fan_in_fan_out=family == "gpt2")
    model, twin = (peft.get_peft_model(each, copy.deepcopy(lora)) for each in (model, twin))
    assert list(packed(model).values()) == list(packings.values())
    expected = dsquant.quantize_weights(twin, "int8", include="base_layer")
    torch.testing.assert_close(logits(model), logits(expected), rtol=0, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "how",
    [
        {},
        {"avg_fn": swa_utils.get_ema_avg_fn(0.7)},
        {"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(0.7)},
        {"multi_avg_fn": swa_utils.get_swa_multi_avg_fn()},
    ],
)
def test_averaging_moves_the_adapters_and_no_packed_byte(dtype, how):
    model = dsquant.quantize_weights(tiny("llama").to(dtype))
    model = peft.get_peft_model(model, peft.LoraConfig())
    average = swa_utils.AveragedModel(model, **how)
    for value in (0, 1, 1):
        for param in model.parameters():
            param.data.fill_(value) if param.requires_grad else None
        average.update_parameters(model)
    for ours, theirs in zip(average.parameters(), model.parameters(), strict=True):
        if isinstance(theirs, QuantizedWeight):
            assert torch.equal(ours.to_flat(torch.uint8), theirs.to_flat(torch.uint8))
        elif theirs.requires_grad:
            assert 0.5 < ours.min() < 0.7


def test_averaging_two_different_packed_weights_is_refused():
    first, second = (dsquant.quantize_weights(nn.Sequential(nn.Linear(64, 8))) for _ in range(2))
    with pytest.raises(UnsupportedError, match="would change QuantizedWeight\\('0.weight'"):
        torch._foreach_lerp_([first[0].weight], [second[0].weight], 0.5)


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_accelerate_offloads_the_packed_bytes(tmp_path, family):
    model = dsquant.quantize_weights(tiny(family).bfloat16())
    expected, name = logits(model), "model.layers.0.self_attn.q_proj.weight"
    accelerate.cpu_offload(on_host := copy.deepcopy(model), torch.device("cpu"))
    accelerate.disk_offload(model, tmp_path, torch.device("cpu"))
    assert model.get_parameter(name).is_meta
    assert (tmp_path / f"{name}.dat").stat().st_size == 64 * 64 * 4.5 / 8
    assert torch.equal(logits(model), expected)
    assert torch.equal(logits(on_host), expected)


def test_errors_name_the_parameter(load):
    model, name = load().to("cpu", torch.bfloat16), "'model.layers.0.self_attn.q_proj.weight'"
    weight = model.model.layers[0].self_attn.q_proj.weight
    with pytest.raises(UnsupportedError, match=name):
        nn.init.normal_(weight)
    weight.requires_grad_(True)
    with pytest.raises(UnsupportedError, match=name):
        model(TOKENS)
    with pytest.raises(UnsupportedError, match=name):
        dsquant.AdamW(model.parameters())
    with pytest.raises(UnsupportedError, match="'lm_head.weight' is torch.float64"):
        dsquant.AdamW(dsquant.parameter_groups(nn.ModuleDict({"lm_head": model.lm_head.double()})))


def test_adapters_get_gradients_under_reentrant_checkpointing():
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.ViTConfig(image_size=16, num_hidden_layers=1, **sizes)
    model = dsquant.quantize_weights(transformers.ViTForImageClassification(config))
    model.gradient_checkpointing_enable({"use_reentrant": True})
    lora = peft.LoraConfig(target_modules="all-linear", modules_to_save=["classifier"])
    model = peft.get_peft_model(model, lora).train()
    model(pixel_values=torch.randn(1, 3, 16, 16), labels=torch.tensor([1])).loss.backward()
    assert all(param.grad is not None for param in model.parameters() if param.requires_grad)


@pytest.mark.parametrize("targets", [[], ["experts.gate_up_proj", "experts.down_proj"]])
def test_unmerging_gives_the_packed_weights_back(targets):
    model = dsquant.quantize_weights(tiny("mixtral"))
    lora = peft.LoraConfig(
        target_modules=["q_proj"], target_parameters=targets or None, init_lora_weights=False
    )
    model = peft.get_peft_model(model, lora)
    packings, expected = packed(model), logits(model)
    for _ in range(2):
        model.merge_adapter()
        torch.testing.assert_close(logits(model), expected, rtol=0, atol=1e-4)
        model.unmerge_adapter()
        assert packed(model) == packings
        assert torch.equal(logits(model), expected)

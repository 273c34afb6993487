"""peft's adapters on quantized experts, against peft's own code on the decoded model."""

import peft
import pytest
import torch

from dsquant import DSQuantError, quantize_weights
from dsquant.hf import lora
from tests.experts.support import FAMILIES, STACKS, TOKENS, decoded_twin, logits, tiny, with_lora


def gradients(model):
    model.train()(TOKENS, labels=TOKENS).loss.backward()
    return {name: param.grad for name, param in model.named_parameters() if param.requires_grad}


def adapted_stacks(model):
    return {getattr(module, "parameter_name", None) for module in model.modules()} - {
        None,
        "weight",
    }


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *[(family, {}) for family in FAMILIES],
        # peft turns these into target_parameters, and adapts the router too
        ("mixtral", {"target_modules": "all-linear", "target_parameters": None}),
        ("qwen3", {"target_modules": ["gate_proj", "up_proj"], "target_parameters": None}),
    ],
)
def test_gradients_and_saved_adapters_are_pefts(family, settings, tmp_path):
    base = quantize_weights(tiny(family, use_cache=False))
    twin, before = decoded_twin(base), logits(base)
    base.gradient_checkpointing_enable()
    model = with_lora(base, **settings)
    assert "gate_up_proj" in adapted_stacks(model)
    model.save_pretrained(tmp_path)
    plain = peft.PeftModel.from_pretrained(twin, tmp_path, is_trainable=True)
    torch.testing.assert_close(logits(model), logits(plain), rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(gradients(model), gradients(plain), rtol=1e-3, atol=1e-5)
    assert not torch.allclose(logits(model), before, atol=0.01)
    with model.disable_adapter():
        assert torch.equal(logits(model.eval()), before)


def test_two_active_adapters_and_a_compiled_model():
    base = quantize_weights(tiny("gpt_oss", num_hidden_layers=1))
    models = [with_lora(each) for each in (decoded_twin(base), base)]
    for model in models:
        torch.manual_seed(3)
        second = peft.LoraConfig(
            r=2, target_modules=[], target_parameters=STACKS, init_lora_weights=False
        )
        model.add_adapter("second", second)
        model.base_model.set_adapter(["default", "second"])
    torch.testing.assert_close(*map(logits, models), rtol=1e-4, atol=1e-4)
    block, hidden = base.model.layers[0].mlp, torch.randn(1, 12, 64)
    assert torch.equal(torch.compile(block, backend="eager")(hidden)[0], block(hidden)[0])


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_the_recipes_targets(family, tmp_path):
    def adapted(**settings):
        return lora.add_adapters(quantize_weights(tiny(family)), lora.LoraSettings(**settings))

    assert adapted_stacks(adapted()) == {"gate_up_proj", "down_proj"}
    assert adapted_stacks(adapted(targets=["q_proj"])) == set()
    adapted(targets=["down_proj"]).save_pretrained(tmp_path)
    assert adapted_stacks(lora.load_adapters(tiny(family), tmp_path)) == {"down_proj"}
    with pytest.raises(DSQuantError, match="dropout"):
        adapted(targets=["down_proj"], dropout=0.1)
    if family == "gpt_oss":
        assert adapted_stacks(adapted(dropout=0.1)) == set()


@pytest.mark.parametrize("family", FAMILIES)
def test_merge_and_unload(family):
    model = with_lora(quantize_weights(tiny(family)))
    expected = logits(model)
    torch.testing.assert_close(logits(model.merge_and_unload()), expected, rtol=1e-4, atol=1e-4)

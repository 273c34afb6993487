"""Tiny mixtures of experts."""

import copy

import torch
import transformers

import dsquant

TOKENS = torch.arange(48).view(2, 24) * 7 % 32
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
# No two sizes of a stack are equal, so that a transposition shows.
_SIZES = {
    "vocab_size": 32,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "num_experts_per_tok": 2,
    "num_local_experts": 5,
}
_FAMILIES = {
    "mixtral": ("MixtralForCausalLM", {}),
    "qwen3": ("Qwen3MoeForCausalLM", {"moe_intermediate_size": 128}),
    "gpt_oss": ("GptOssForCausalLM", {}),  # transposed, interleaved, with biases
    "phimoe": ("PhimoeForCausalLM", {}),  # its router is an nn.Linear
    "olmoe": ("OlmoeForCausalLM", {"eos_token_id": 0}),  # ZeRO-3 gathers its modules one by one
}
FAMILIES = ["mixtral", "qwen3", "gpt_oss"]


def tiny(family, dtype=torch.float32, **changes):
    name, settings = _FAMILIES[family]
    model_class = getattr(transformers, name)
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**_SIZES | settings | changes)).eval()
    for parameter in model.parameters():  # large enough that the experts decide the logits
        parameter.data += 0.08 * torch.randn_like(parameter)
    return model.to(dtype)


def decoded_twin(model):
    """It runs transformers' own code on floats."""
    return dsquant.dequantize_weights(copy.deepcopy(model))


@torch.no_grad()
def logits(model, tokens=TOKENS):
    return model(tokens).logits


def with_lora(model, **settings):
    import peft

    torch.manual_seed(2)
    settings = {"target_modules": ["q_proj"], "target_parameters": STACKS} | settings
    return peft.get_peft_model(model, peft.LoraConfig(r=4, init_lora_weights=False, **settings))


def packed_bytes(model):
    weights = model.named_parameters()
    return {name: w.to_flat(torch.uint8) for name, w in weights if hasattr(w, "to_flat")}

"""Tiny models of the families that store their tensors in different ways."""

import safetensors.torch
import tokenizers
import torch
import transformers

TOKENS = torch.arange(24).view(2, 12) * 7 % 50
_DECODER = {
    "vocab_size": 50,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
_FAMILIES = {
    "llama": ("LlamaForCausalLM", _DECODER),
    "tied": ("LlamaForCausalLM", {**_DECODER, "tie_word_embeddings": True}),
    "gpt2": ("GPT2LMHeadModel", {"vocab_size": 50, "n_embd": 64, "n_layer": 1, "n_head": 2}),
    # Stored expert by expert, and stacked in the model. 10 sorts before 2 as text.
    "mixtral": ("MixtralForCausalLM", {**_DECODER, "num_local_experts": 11}),
    "bert": ("BertForMaskedLM", _DECODER),
    "t5": (
        "T5ForConditionalGeneration",
        {"vocab_size": 50, "d_model": 64, "d_ff": 64, "num_layers": 1, "num_heads": 32, "d_kv": 2},
    ),
}
FAMILIES = list(_FAMILIES)


def tiny(family, **changes):
    name, settings = _FAMILIES[family]
    model_class = getattr(transformers, name)
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**settings | changes)).eval()
    for parameter in model.parameters():  # biases and norms too, so that a lost one shows
        parameter.data += 0.02 * torch.randn_like(parameter)
    return model


@torch.no_grad()
def logits(model):
    more = {"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {}
    return model(TOKENS, **more).logits


def rewrite(folder, change):
    """Replace the single file's tensors by `change(tensors)`."""
    path = folder / "model.safetensors"
    tensors = {name: value.clone() for name, value in safetensors.torch.load_file(path).items()}
    safetensors.torch.save_file(change(tensors), path, {"format": "pt"})


def save_with_tokenizer(model, folder):
    """The tokenizer has a chat template, and the words w0 to w49."""
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({f"w{number}": number for number in range(50)}, "w0")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    tokenizer.chat_template = "{% for message in messages %}w1 {{ message.content }}{% endfor %}"
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)


def with_stored_transposes(folder):
    """Saves a Qwen3-VL-MoE as the hub has it, with each stack as [experts, inputs, outputs]."""
    text = _DECODER | {"moe_intermediate_size": 96, "num_experts": 3, "num_experts_per_tok": 2}
    vision = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2}
    vision |= {"out_hidden_size": 64, "patch_size": 2, "deepstack_visual_indexes": []}
    config = transformers.Qwen3VLMoeConfig(text_config=text, vision_config=vision)
    model = transformers.Qwen3VLMoeForConditionalGeneration(config).bfloat16()
    model.config.architectures, model.config.dtype = [type(model).__name__], torch.bfloat16
    model.config.save_pretrained(folder)
    state = {
        k: (v.mT if ".experts." in k else v).contiguous() for k, v in model.state_dict().items()
    }
    safetensors.torch.save_file(state, folder / "model.safetensors", {"format": "pt"})
    return model

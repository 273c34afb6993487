"""Everything that knows transformers, accelerate or peft."""

import importlib
from typing import Any

import wrapt

from dsquant.errors import UnsupportedError
from dsquant.utils.requirements import require


def require_transformers(feature: str, oldest: str = "5.1") -> None:
    """The default is what building and loading a model needs: `_get_dtype_plan` came with 5.1."""
    require("transformers", feature, oldest)


def install_import_hooks() -> None:
    """Join accelerate, peft and transformers if the program ever imports them."""
    wrapt.register_post_import_hook("dsquant.hf.accelerator:install", "accelerate")
    wrapt.register_post_import_hook("dsquant.hf.experts:register", "transformers.integrations.moe")
    wrapt.register_post_import_hook("dsquant.hf.experts:join_peft", "peft.tuners.lora.layer")
    wrapt.register_post_import_hook("dsquant.hf.peft_layers:install", "peft.tuners.lora.layer")
    wrapt.register_post_import_hook("dsquant.hf.peft_layers:keep_input_gradients", "peft")
    wrapt.register_post_import_hook("dsquant.hf.footprint:install", "transformers.modeling_utils")
    wrapt.register_post_import_hook(_register_quantizer, "transformers.quantizers.auto")
    wrapt.register_post_import_hook(
        "dsquant.hf.decay_groups:install", "transformers.integrations.deepspeed"
    )


def _register_quantizer(_: Any) -> None:
    """So that `from_pretrained` opens a quantized folder after a bare `import dsquant`."""
    try:
        require_transformers("DSQuantConfig")
    except UnsupportedError:
        return
    importlib.import_module("dsquant.hf.quantizer")

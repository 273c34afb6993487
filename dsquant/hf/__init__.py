"""Everything that knows transformers, accelerate or peft."""

import wrapt

from dsquant.utils.requirements import require


def require_transformers(feature: str, oldest: str = "5.1") -> None:
    """The default is what building and loading a model needs: `_get_dtype_plan` came with 5.1."""
    require("transformers", feature, oldest)


def install_import_hooks() -> None:
    """Patch accelerate and Trainer if the program ever imports them."""
    wrapt.register_post_import_hook("dsquant.hf.accelerator:install", "accelerate")
    wrapt.register_post_import_hook("dsquant.hf.experts:register", "transformers.integrations.moe")
    wrapt.register_post_import_hook("dsquant.hf.experts:join_peft", "peft.tuners.lora.layer")
    wrapt.register_post_import_hook("dsquant.hf.peft_merge:install", "peft.tuners.lora.layer")
    wrapt.register_post_import_hook(
        "dsquant.hf.decay_groups:install", "transformers.integrations.deepspeed"
    )

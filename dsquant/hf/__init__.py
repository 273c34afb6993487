"""Everything that knows transformers or accelerate."""

import wrapt


def join_when_imported() -> None:
    """accelerate would swap a dsquant optimizer for DeepSpeed's float32 one, without a word."""
    wrapt.register_post_import_hook("dsquant.hf.accelerator:install", "accelerate")
    wrapt.register_post_import_hook(
        "dsquant.hf.one_group:install", "transformers.integrations.deepspeed"
    )

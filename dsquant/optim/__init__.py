"""The optimizers."""

import wrapt

from dsquant.optim.adam import Adam, AdamW
from dsquant.optim.ademamix import AdEMAMix
from dsquant.optim.aliases import (
    Adam4bit,
    Adam8bit,
    Adam32bit,
    AdamW4bit,
    AdamW8bit,
    AdamW32bit,
    AdEMAMix8bit,
    AdEMAMix32bit,
    Lion8bit,
    Lion32bit,
    PagedAdam,
    PagedAdam8bit,
    PagedAdam32bit,
    PagedAdamW,
    PagedAdamW8bit,
    PagedAdamW32bit,
    PagedAdEMAMix,
    PagedAdEMAMix8bit,
    PagedAdEMAMix32bit,
    PagedLion,
    PagedLion8bit,
    PagedLion32bit,
    SGD8bit,
    SGD32bit,
)
from dsquant.optim.lion import Lion
from dsquant.optim.sgd import SGD

__all__ = [
    "SGD",
    "AdEMAMix",
    "AdEMAMix8bit",
    "AdEMAMix32bit",
    "Adam",
    "Adam4bit",
    "Adam8bit",
    "Adam32bit",
    "AdamW",
    "AdamW4bit",
    "AdamW8bit",
    "AdamW32bit",
    "Lion",
    "Lion8bit",
    "Lion32bit",
    "PagedAdEMAMix",
    "PagedAdEMAMix8bit",
    "PagedAdEMAMix32bit",
    "PagedAdam",
    "PagedAdam8bit",
    "PagedAdam32bit",
    "PagedAdamW",
    "PagedAdamW8bit",
    "PagedAdamW32bit",
    "PagedLion",
    "PagedLion8bit",
    "PagedLion32bit",
    "SGD8bit",
    "SGD32bit",
]

_DCP = "torch.distributed.checkpoint"
wrapt.register_post_import_hook(f"{__name__}.state.dcp_loading:install", _DCP)
wrapt.register_post_import_hook(f"{__name__}.state.full_loading:install", f"{_DCP}.state_dict")

"""The optimizers."""

from dsquant.optim.adam import Adam, AdamW
from dsquant.optim.ademamix import AdEMAMix
from dsquant.optim.aliases import (
    Adam4bit,
    Adam8bit,
    AdamW4bit,
    AdamW8bit,
    AdEMAMix8bit,
    AdEMAMix32bit,
    Lion8bit,
    PagedAdamW8bit,
    PagedAdEMAMix,
    PagedAdEMAMix8bit,
    PagedAdEMAMix32bit,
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
    "AdamW",
    "AdamW4bit",
    "AdamW8bit",
    "Lion",
    "Lion8bit",
    "PagedAdEMAMix",
    "PagedAdEMAMix8bit",
    "PagedAdEMAMix32bit",
    "PagedAdamW8bit",
]

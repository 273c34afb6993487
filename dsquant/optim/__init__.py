"""The optimizers."""

from dsquant.optim.adam import Adam, AdamW
from dsquant.optim.ademamix import AdEMAMix

__all__ = ["AdEMAMix", "Adam", "AdamW"]

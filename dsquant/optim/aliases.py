"""The names of bitsandbytes' and torchao's optimizers. A name fixes what it says."""

from dsquant.optim.adam import Adam, AdamW
from dsquant.optim.ademamix import AdEMAMix
from dsquant.optim.lion import Lion


class AdamW8bit(AdamW, bits=8):
    pass


class AdamW4bit(AdamW, bits=4):
    pass


class Adam8bit(Adam, bits=8):
    pass


class Adam4bit(Adam, bits=4):
    pass


class Lion8bit(Lion, bits=8):
    pass


class PagedAdamW8bit(AdamW, bits=8, paged=True):
    pass


class AdEMAMix8bit(AdEMAMix, bits=8):
    pass


class AdEMAMix32bit(AdEMAMix, bits=32):
    pass


class PagedAdEMAMix(AdEMAMix, paged=True):
    """Its state has 32 bits unless `optim_bits` or `bits` says otherwise, as in bitsandbytes."""

    _default_bits = 32


class PagedAdEMAMix8bit(AdEMAMix, bits=8, paged=True):
    pass


class PagedAdEMAMix32bit(AdEMAMix, bits=32, paged=True):
    pass

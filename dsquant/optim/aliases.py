"""The names of bitsandbytes' and torchao's optimizers. A name fixes what it says."""

from dsquant.optim.adam import Adam, AdamW
from dsquant.optim.ademamix import AdEMAMix
from dsquant.optim.lion import Lion
from dsquant.optim.sgd import SGD


class _BitsandbytesAdam(Adam):
    """For the names that bitsandbytes alone has. Its Adam decays the weight as AdamW does."""

    _decoupled = True


class AdamW4bit(AdamW, bits=4):
    pass


class AdamW8bit(AdamW, bits=8):
    pass


class AdamW32bit(AdamW, bits=32):
    pass


class PagedAdamW(AdamW, paged=True):
    """32 bits unless `optim_bits` or `bits` says otherwise, as in bitsandbytes."""

    _default_bits = 32


class PagedAdamW8bit(AdamW, bits=8, paged=True):
    pass


class PagedAdamW32bit(AdamW, bits=32, paged=True):
    pass


class Adam4bit(Adam, bits=4):
    pass


class Adam8bit(Adam, bits=8):
    _warns_of_decay = True


class Adam32bit(_BitsandbytesAdam, bits=32):
    pass


class PagedAdam(_BitsandbytesAdam, paged=True):
    """32 bits unless `optim_bits` or `bits` says otherwise, as in bitsandbytes."""

    _default_bits = 32


class PagedAdam8bit(_BitsandbytesAdam, bits=8, paged=True):
    pass


class PagedAdam32bit(_BitsandbytesAdam, bits=32, paged=True):
    pass


class AdEMAMix8bit(AdEMAMix, bits=8):
    pass


class AdEMAMix32bit(AdEMAMix, bits=32):
    pass


class PagedAdEMAMix(AdEMAMix, paged=True):
    """32 bits unless `optim_bits` or `bits` says otherwise, as in bitsandbytes."""

    _default_bits = 32


class PagedAdEMAMix8bit(AdEMAMix, bits=8, paged=True):
    pass


class PagedAdEMAMix32bit(AdEMAMix, bits=32, paged=True):
    pass


class Lion8bit(Lion, bits=8):
    pass


class Lion32bit(Lion, bits=32):
    pass


class PagedLion(Lion, paged=True):
    """32 bits unless `optim_bits` or `bits` says otherwise, as in bitsandbytes."""

    _default_bits = 32


class PagedLion8bit(Lion, bits=8, paged=True):
    pass


class PagedLion32bit(Lion, bits=32, paged=True):
    pass


class SGD8bit(SGD, bits=8):
    pass


class SGD32bit(SGD, bits=32):
    pass

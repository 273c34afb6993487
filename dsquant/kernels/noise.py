"""The counter-based noise of stochastic rounding.

An element's noise is a hash of the seed, the step, its tensor's key and its global index, so it
is the same on every replica, after every resume and at every world size:

    word  = (digest(seed, step) ^ key) * SEED_MULTIPLIER + index * INDEX_MULTIPLIER
    noise = (word ^ word >> 15) * STREAM_MULTIPLIERS[stream]          (all modulo 2**32)

The weight is stream 0 and the moments follow. Codecs read the high bits, which the multiplication
mixes best. Each line is one-to-one, so an element's noise is as uniform, and as independent from
step to step, as the digest.
"""

import functools
import hashlib

MASK = 0xFFFFFFFF
INDEX_MULTIPLIER = 0x9E3779B1
SEED_MULTIPLIER = 0x7FEB352D
STREAM_MULTIPLIERS = (0x846CA68B, 0xC2B2AE35, 0x27D4EB2F, 0x165667B1)


@functools.lru_cache(maxsize=64)
def digest(*numbers: int) -> int:
    """32 well-mixed bits that depend on nothing but `numbers`."""
    return int.from_bytes(hashlib.blake2s(repr(numbers).encode(), digest_size=4).digest(), "little")

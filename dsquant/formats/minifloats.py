"""Blocks of small floats that share a scale: MXFP4, NVFP4 and MXFP8.

Each run of a row is first multiplied by a square `rotation`, giving y. A block of y has a scale S
of one byte, and its row a global scale G. An element's code is that of y * (G / S), saturating,
and decodes to value * (S / G). At 4 bits an even element is the low half of its byte.

A block that holds a NaN or an infinity gets the scale NaN, so all of it decodes to NaN.
"""

import enum
from typing import NamedTuple

ROTATIONS = ("hadamard", "identity", "gsr")
ROTATION_SIZES = (16, 32, 64, 128)
SCALE_FLOOR = 1e-8
ABS_MAX_GLOBAL_SCALE = 3.0  # takes absmax / S, which is from 1 to 2, to the top octave of E2M1
QUEST_FACTOR = 2.92247856 / 6  # puts the largest value where it best clips a Gaussian


class Minifloat(NamedTuple):
    bits: int
    mantissa_bits: int
    min_exponent: int  # of a normal number
    largest: float


E2M1 = Minifloat(4, 1, 0, 6.0)
E4M3 = Minifloat(8, 3, -6, 448.0)
NVFP4_LARGEST = E2M1.largest * E4M3.largest


class Scaling(enum.IntEnum):
    """How a block gets S. The first three store its exponent plus 127 (E8M0)."""

    MX = 0  # 2^(floor(log2 absmax) - headroom), and 1 for a block of zeros
    ABS_MAX = 1  # 2^floor(log2(absmax + SCALE_FLOOR))
    QUEST = 2  # 2^floor(log2(deviation * QUEST_FACTOR + SCALE_FLOOR))
    NV = 3  # G * absmax / 6 as an E4M3


class BlockCodec(NamedTuple):
    element: Minifloat
    block: int
    scaling: Scaling
    headroom: int = 0
    ties_to_even: bool = True  # else toward zero. Scales always tie to even
    # Also try this many scales below and above S, and keep the least squared error.
    below: int = 0
    above: int = 0

    @property
    def scale_bytes(self) -> tuple[int, int, int]:
        """The least and the greatest scale that is written, and the byte of NaN."""
        return (0, 0x7E, 0x7F) if self.scaling == Scaling.NV else (1, 0xFE, 0xFF)


MXFP4 = BlockCodec(E2M1, 32, Scaling.MX, headroom=2)
MXFP4_ABS_MAX = BlockCodec(E2M1, 32, Scaling.ABS_MAX)
# Without SCALE_FLOOR, under which small gradients would all round to zero.
MXFP4_UNFLOORED = BlockCodec(E2M1, 32, Scaling.MX)
MXFP4_QUEST = BlockCodec(E2M1, 32, Scaling.QUEST)
NVFP4 = BlockCodec(E2M1, 16, Scaling.NV)
MXFP8 = BlockCodec(E4M3, 32, Scaling.MX, headroom=7)
MXFP8_TILES = MXFP8._replace(block=32 * 32)

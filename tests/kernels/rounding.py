"""How far a GPU's step may be from the reference's, when both start from the same state.

A GPU fuses some multiply-adds, and its root and quotient are approximate. Now and then that tips a
rounding to the next level. No element may be further off than that, and few that far.
"""

import torch

from dsquant import QuantizedState, kernels
from dsquant.kernels.reference import masters
from tests.support import floats

CLOSE = 1e-5
# The last bit of an unsigned block's ends can widen each of its 254 steps by a unit.
CLOSE_ON_A_GRID = CLOSE + 254 * 2**-23


def neighbours(moment, direction):
    """The values of the codes one level above or below."""
    if not isinstance(moment, QuantizedState):
        return moment
    codec, codes = moment.encoded.codec, moment.codes.int()
    size = 2**codec.bits
    least, most = (1 - size // 2, size // 2 - 1) if codec.signed else (0, size - 1)
    moved = 0
    for shift in range(0, 8, codec.bits):
        code = ((codes >> shift) - least) % size + least
        moved |= (code + direction).clamp(least, most) % size << shift
    return kernels.dequantize(moment.encoded._replace(codes=moved.to(torch.uint8)))


def assert_between(actual, expected, least, most, slack):
    assert torch.equal(actual.isnan(), expected.isnan())
    same = (actual == expected) | actual.isnan()
    inside = (least - slack <= actual) & (actual <= most + slack)
    assert (same | inside).all(), (actual[~(same | inside)], expected[~(same | inside)])
    tipped = ~same & ((actual - expected).abs() > slack)
    assert tipped.sum() <= 1 + 0.01 * tipped.numel()


def master(param, state):
    weight, correction = param.detach().cpu(), state.get("master_correction")
    return weight.float() if correction is None else masters.join(weight, correction.cpu())


def assert_within_rounding(actual, expected):
    """Two optimizers after one step. The second is on the CPU."""
    (group,) = expected.param_groups
    for (param, state), (twin, twin_state) in zip(
        actual.state.items(), expected.state.items(), strict=True
    ):
        weight, kind = master(twin, twin_state), torch.finfo(twin.dtype)
        further_bits = group.get("master_bits", 16) - 16 if kind.bits == 16 else 0
        level = weight.abs().clamp(min=kind.tiny) * kind.eps / 2**further_bits
        slack = 2**-22 * weight.abs() + 10 * CLOSE * group["lr"]
        if getattr(first := twin_state[expected.moments[0].name], "bits", 32) == 4:
            # The weight makes up for this moment's rounding, and so follows where that tips.
            ours = floats(state[expected.moments[0].name]).cpu()
            level = level + 4 * group["lr"] * ~torch.isclose(ours, floats(first), 1e-3, 0)
        assert_between(master(param, state), weight, weight - level, weight + level, slack)
        for kind in expected.moments:
            moment = twin_state[kind.name]
            least, values, most = (neighbours(moment, direction) for direction in (-1, 0, 1))
            on_a_grid = isinstance(moment, QuantizedState) and not kind.signed
            slack = (CLOSE_ON_A_GRID if on_a_grid else CLOSE) * least.abs().maximum(most.abs())
            if kind.signed:  # a difference, whose error follows its terms
                terms = twin.grad.float().abs() + group["weight_decay"] * weight.abs()
                slack += 2**-22 * terms.nan_to_num(0, 0).clamp(max=2.0**64)
            assert_between(floats(state[kind.name]).cpu(), values, least, most, slack)

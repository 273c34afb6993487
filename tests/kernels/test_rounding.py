"""The bound for a GPU must admit a GPU's arithmetic, which Triton's interpreter does not have."""

import torch

import dsquant
from tests.kernels.rounding import assert_within_rounding
from tests.support import parameters, train


def test_the_bound_admits_a_last_bit_that_moves_a_blocks_whole_grid():
    """Once in 254 blocks, a largest value that is one unit higher widens each of the 254 steps."""
    runs = []
    for units in (254 * 4000, 254 * 4000 - 1):
        optimizer = dsquant.AdamW(parameters((4096,)))
        train(optimizer, range(1))
        (state,) = optimizer.state.values()
        squares = 1 + torch.arange(4096) % 256 % 127 * 8000 * 2.0**-23
        squares[255::256] = 1 + units * 2.0**-23
        state["exp_avg_sq"].copy_(squares)
        runs.append(optimizer)
    assert_within_rounding(*runs)

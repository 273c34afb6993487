import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional

from dsquant import DSQuantError, QuantizedState
from tests.support import same_bytes

pytestmark = pytest.mark.slow


def shards(shape, bits):
    values = [torch.rand(shape) * (rank + 1) for rank in range(2)]
    return [QuantizedState.from_float(value, bits=bits, signed=False) for value in values]


def gather_every_way(shape, bits):
    everyone = shards(shape, bits)
    mine, expected = everyone[dist.get_rank()], torch.cat([s.dequantize() for s in everyone])

    gathered = functional.all_gather_tensor(mine, 0, dist.group.WORLD)
    gathered = gathered.wait() if hasattr(gathered, "wait") else gathered
    assert isinstance(gathered, QuantizedState)
    assert type(gathered.codes) is torch.Tensor
    assert torch.equal(gathered.codes.flatten(), torch.cat([s.codes.flatten() for s in everyone]))
    assert torch.equal(gathered.dequantize(), expected)

    dense, state = (
        torch.empty_like(expected),
        QuantizedState.zeros(expected.shape, bits=bits, signed=False),
    )
    dist.all_gather_into_tensor(dense, mine)
    dist.all_gather_into_tensor(state, mine, async_op=True).wait()
    assert torch.equal(dense, expected)
    assert same_bytes(state, QuantizedState.from_float(expected, bits=bits, signed=False))

    received = [torch.empty_like(mine) for _ in everyone]
    dist.all_gather(received, mine)
    assert all(map(same_bytes, received, everyone))

    dist.broadcast(mine, 1)
    assert same_bytes(mine, everyone[1])


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("shape", [(3, 301), (512,), (401,)])
def test_all_gather_and_broadcast_move_codes(ranks, shape, bits):
    ranks(2).run(gather_every_way, shape, bits)


def refuse():
    state = shards((600,), 8)[0]
    with pytest.raises(DSQuantError, match="allreduce"):
        dist.all_reduce(state)
    with pytest.raises(DSQuantError, match="whole blocks"):
        dist.broadcast(state[3:], 0)


def test_collectives_that_would_write_to_a_copy_raise(ranks):
    ranks(2).run(refuse)

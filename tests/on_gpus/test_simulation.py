"""The simulated GPU fails where CUDA and NCCL would, or the other tests here would prove little."""

import pytest
import torch
import torch.distributed as dist

from tests.simulated_gpu.ranks import on_cards, own_device

pytestmark = pytest.mark.skipif(on_cards(), reason="a card would crash, hang, or win the race")


def keeps_devices_apart():
    ones = torch.ones(4, device=own_device())
    freed = ones.clone()
    freed.untyped_storage().resize_(0)
    for message, action in {
        "same device": lambda: ones + torch.ones(4),
        "two devices": lambda: ones @ ones.to(torch.device(ones.device.type, 7)),
        "numpy": ones.numpy,
        "pin": ones.pin_memory,
        "was freed": freed.sum,
    }.items():
        with pytest.raises((RuntimeError, TypeError), match=message):
            action()
    assert (ones * torch.tensor(2))[torch.tensor([0])].tolist() == [2]
    assert torch.empty_like(ones).isnan().all()


def copies_asynchronously():
    ones, host = torch.ones(4, device=own_device()), torch.zeros(4, pin_memory=True)
    with torch.Stream() as side:
        host.copy_(ones, non_blocking=True)
    torch.accelerator.current_stream().synchronize()
    assert not host.any()
    side.record_event().synchronize()
    assert host.all()

    with side:
        host.copy_(ones * 2, non_blocking=True)
    with pytest.raises(RuntimeError, match="race: two streams"):
        ones.copy_(host, non_blocking=True)
    torch.accelerator.current_stream().wait_stream(side)
    assert ones.copy_(host, non_blocking=True).tolist() == [2] * 4

    ones.copy_(host, non_blocking=True)
    host.zero_()
    with pytest.raises(RuntimeError, match="race: the host changed"):
        torch.accelerator.synchronize()


def keeps_the_rules_of_nccl():
    ones = torch.ones(4, 2, device=own_device())
    for message, tensor in {
        "device type cpu": ones.cpu(),
        "int16 is not supported": ones.short(),
        "contiguous": ones[:, 0],
    }.items():
        with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
            dist.all_reduce(tensor)
    with torch.accelerator.device_index(7), pytest.raises(RuntimeError, match="Duplicate GPU"):
        dist.all_gather_object([None] * 2, "an object")
    dist.all_reduce(ones)
    assert ones.eq(2).all()


@pytest.mark.parametrize(
    "check", [keeps_devices_apart, copies_asynchronously, keeps_the_rules_of_nccl]
)
def test_the_simulation(gpu_ranks, check):
    gpu_ranks().run(check)

import torch

from dsquant.utils.heap import Recycler


def test_memory_is_used_again_only_once_no_view_is_left():
    recycler = Recycler()
    first = recycler.empty(5000, torch.bfloat16).fill_(1)
    view = first.data[10:20]
    del first
    second = recycler.empty(5000, torch.bfloat16).fill_(2)
    assert (view == 1).all()
    del view
    assert (recycler.empty(5000, torch.bfloat16) == 1).all()
    assert (second == 2).all()

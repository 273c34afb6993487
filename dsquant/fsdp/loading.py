"""Loading a model into FSDP2's shards, so that no rank holds more than one whole tensor."""

import torch
from torch import nn

from dsquant.fsdp.dtensors import local
from dsquant.utils.heap import release_free_memory


class RowKeeper:
    """A `place` for `load_model`: it keeps this rank's rows, and leaves the model empty."""

    def __init__(self, shard: int, shards: int) -> None:
        self._shard, self._shards, self._rows = shard, shards, dict[str, torch.Tensor]()

    def __call__(self, model: nn.Module, name: str, parameter: nn.Parameter) -> None:
        size = -(-len(parameter) // self._shards)  # as torch.chunk cuts
        self._rows[name] = parameter.detach()[self._shard * size :][:size].to("cpu", copy=True)
        empty = nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)
        torch.utils.swap_tensors(parameter, empty)  # in place, for the modules that share it

    def fill(self, model: nn.Module, device: torch.device) -> None:
        """Give the model, which `fully_shard` has since taken, its shards on `device`."""
        if not self._rows:
            return
        # Unlike to_empty, this keeps the buffers. Unwritten memory on a CPU costs nothing yet.
        model._apply(lambda each: torch.empty_like(each, device=device) if each.is_meta else each)
        for name, parameter in model.named_parameters():
            if (rows := self._rows.pop(name)).numel():
                local(parameter).detach().copy_(rows)
            release_free_memory()

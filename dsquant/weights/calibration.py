"""How much each input of each layer matters, measured by running the model."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from dsquant.errors import ConfigError
from dsquant.utils import ranks
from dsquant.weights.slots import Slot

See = Callable[[str, torch.Tensor], None]

# Added to each input, as a share of the median: one that is zero here may not be on other data.
_FLOOR = 0.01


def input_importance(
    model: nn.Module, slots: Mapping[str, Slot], calibration: Iterable[Any]
) -> dict[str, torch.Tensor]:
    """Each input's mean square over all ranks, shaped to broadcast against its weight.

    A batch is the model's one argument, a tuple of arguments or a dict of keywords. Tied slots
    share a result. There is none for an embedding's weight, nor for one that no rank ran.
    """
    embeddings = (part for part in model.modules() if isinstance(part, nn.Embedding))
    looked_up = {_key(Slot(part)) for part in embeddings}
    measured = {name: slot for name, slot in slots.items() if _key(slot) not in looked_up}
    sums = _Sums(measured)
    watch_inputs(
        model, {name: slot.module for name, slot in measured.items()}, calibration, sums.add
    )
    totals, importance = sums.on_all_ranks(device_of(model)), {}
    for name, slot in measured.items():
        total = totals[_key(slot)]
        if not total.isfinite().all():
            raise ConfigError(f"calibration gives {name} an input that is not finite")
        if total[:-1].any():
            squares = (total[:-1] / total[-1]).float()
            squares += _FLOOR * squares[squares > 0].median()
            importance[name] = squares.unsqueeze(1 - slot.input_dim)
    return importance


def device_of(model: nn.Module) -> torch.device:
    """The first GPU that holds a part of the model, or else the CPU."""
    on_gpus = (param.device for param in model.parameters() if not (param.is_cpu or param.is_meta))
    return next(on_gpus, torch.device("cpu"))


def _key(slot: Slot) -> int:
    return id(slot.parameter)


class _Sums:
    """For each weight: the sum of each input's squares, followed by the number of tokens."""

    def __init__(self, slots: Mapping[str, Slot]) -> None:
        self._slots, self._totals = slots, {}
        for slot in slots.values():
            inputs = slot.parameter.shape[slot.input_dim]
            self._totals[_key(slot)] = torch.zeros(inputs + 1, dtype=torch.float64)

    def add(self, name: str, tokens: torch.Tensor) -> None:
        key = _key(self._slots[name])
        total = self._totals[key] = self._totals[key].to(tokens.device)
        total[:-1] += tokens.float().square().sum(0)
        total[-1] += len(tokens)

    def on_all_ranks(self, near: torch.device) -> dict[int, torch.Tensor]:
        totals = {key: total.cpu() for key, total in self._totals.items()}
        if not totals or not dist.is_initialized():
            return totals
        flat = torch.cat(list(totals.values())).to(ranks.device_for(None, near))
        dist.all_reduce(flat)
        parts = flat.cpu().split([len(total) for total in totals.values()])
        return dict(zip(totals, parts, strict=True))


def watch_inputs(
    model: nn.Module, layers: Mapping[str, nn.Module], calibration: Iterable[Any], see: See
) -> None:
    """Run the batches on every rank, and call `see` with each layer's name and its tokens."""
    watcher, near = _Watcher(layers, see), device_of(model)
    with ranks.failing_together(near=near):
        watcher.run(model, calibration)
    if not sum(ranks.gather_objects(watcher.batches, near=near)):
        raise ConfigError("calibration holds no batches")


class _Watcher:
    def __init__(self, layers: Mapping[str, nn.Module], see: See) -> None:
        self.batches, self._layers, self._see = 0, layers, see
        self._mask: torch.Tensor | None = None

    @torch.no_grad()
    def run(self, model: nn.Module, calibration: Iterable[Any]) -> None:
        if isinstance(calibration, torch.Tensor | Mapping | str) or not isinstance(
            calibration, Iterable
        ):
            raise ConfigError(
                f"calibration should be a list or another iterable of batches, not a "
                f"{type(calibration).__name__}"
            )
        with contextlib.ExitStack() as undo:
            for module in model.modules():
                undo.callback(setattr, module, "training", module.training)
            model.eval()
            for name, layer in self._layers.items():
                show = functools.partial(self._show, name)
                undo.enter_context(layer.register_forward_pre_hook(show, with_kwargs=True))
            for batch in calibration:
                self._forward(model, batch)
                self.batches += 1

    def _forward(self, model: nn.Module, batch: Any) -> None:
        keywords = batch if isinstance(batch, Mapping) else {}
        arguments = () if keywords else batch if isinstance(batch, tuple | list) else (batch,)
        self._mask = keywords.get("attention_mask")
        try:
            model(*arguments, **keywords)
        except (TypeError, ValueError, IndexError, AttributeError, RuntimeError) as error:
            raise ConfigError(
                f"the model fails on calibration batch {self.batches}: {error}"
            ) from error

    def _show(self, name: str, _: nn.Module, args: Any, kwargs: Any) -> None:
        inputs = args[0] if args else next(iter(kwargs.values()))
        if self._mask is not None and self._mask.shape == inputs.shape[:-1]:
            inputs = inputs[self._mask.to(inputs.device, torch.bool)]  # padding does not count
        self._see(name, inputs.reshape(-1, inputs.shape[-1]))

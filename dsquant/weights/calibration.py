"""How much each input of each layer matters, measured by running the model."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from dsquant.errors import ConfigError
from dsquant.utils import ranks
from dsquant.weights import experts
from dsquant.weights.slots import Slot

See = Callable[[str, torch.Tensor], None]
_Key = tuple[int, int]  # a parameter's id, and an expert's index

# Added to each input, as a share of the median: one that is zero here may not be on other data.
_FLOOR = 0.01
# An expert may see a token or two, so its inputs also count this many on which all are equal.
_EVEN_TOKENS = 8


def input_importance(
    model: nn.Module, slots: Mapping[str, Slot], calibration: Iterable[Any]
) -> dict[str, torch.Tensor]:
    """Each input's mean square over all ranks, shaped to broadcast against its weight.

    A batch is the model's one argument, a tuple of arguments or a dict of keywords. Tied slots
    share a result. There is none for an embedding's weight, nor for one that no rank ran.
    Each expert of a stack has its own, under its `expert_name`.
    """
    embeddings = (part for part in model.modules() if isinstance(part, nn.Embedding))
    looked_up = {id(Slot(part).parameter) for part in embeddings}
    measured = {name: slot for name, slot in slots.items() if id(slot.parameter) not in looked_up}
    sums = _Sums(measured)
    watch_inputs(
        model, {name: slot.module for name, slot in measured.items()}, calibration, sums.add
    )
    importance = {}
    for name, slot, total in sums.on_all_ranks(device_of(model)):
        if not total.isfinite().all():
            raise ConfigError(f"calibration gives {name} an input that is not finite")
        if total[:-1].any():
            squares = (total[:-1] / total[-1]).float()
            if slot.is_stack:
                squares += squares.mean() * _EVEN_TOKENS / total[-1].item()
            squares += _FLOOR * squares[squares > 0].median()
            importance[name] = squares[:, None] if slot.input_dim == 0 else squares[None]
    return importance


def device_of(model: nn.Module) -> torch.device:
    """The first GPU that holds a part of the model, or else the CPU."""
    on_gpus = (param.device for param in model.parameters() if not (param.is_cpu or param.is_meta))
    return next(on_gpus, torch.device("cpu"))


class _Sums:
    """For each matrix: the sum of each input's squares, followed by the number of tokens."""

    def __init__(self, slots: Mapping[str, Slot]) -> None:
        self._matrices: dict[str, tuple[Slot, _Key]] = {}
        self._totals: dict[_Key, torch.Tensor] = {}
        for name, slot in slots.items():
            shape = slot.parameter.shape
            for index in range(shape[0] if slot.is_stack else 1):
                key = id(slot.parameter), index
                self._matrices[experts.expert_name(name, index) if slot.is_stack else name] = (
                    slot,
                    key,
                )
                self._totals[key] = torch.zeros(shape[slot.input_dim] + 1, dtype=torch.float64)

    def add(self, name: str, tokens: torch.Tensor) -> None:
        _, key = self._matrices[name]
        total = self._totals[key] = self._totals[key].to(tokens.device)
        total[:-1] += tokens.float().square().sum(0)
        total[-1] += len(tokens)

    def on_all_ranks(self, near: torch.device) -> list[tuple[str, Slot, torch.Tensor]]:
        totals = {key: total.cpu() for key, total in self._totals.items()}
        if totals and dist.is_initialized():
            flat = torch.cat(list(totals.values())).to(ranks.device_for(None, near))
            dist.all_reduce(flat)
            parts = flat.cpu().split([len(total) for total in totals.values()])
            totals = dict(zip(totals, parts, strict=True))
        return [(name, slot, totals[key]) for name, (slot, key) in self._matrices.items()]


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
                hook = self._show_experts if experts.stacks_of(layer) else self._show
                show = functools.partial(hook, name)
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

    def _show_experts(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        hidden, chosen, *_ = inspect.signature(module.forward).bind(*args, **kwargs).args
        if self._mask is not None and self._mask.numel() == len(hidden):
            kept = self._mask.flatten().to(hidden.device, torch.bool)
            hidden, chosen = hidden[kept], chosen[kept]
        attribute = name.rpartition(".")[2]
        for index, tokens in experts.inputs_by_expert(module, attribute, hidden, chosen):
            self._see(experts.expert_name(name, index), tokens)

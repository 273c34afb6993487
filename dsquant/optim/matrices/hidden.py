"""Telling a model's hidden matrices, which Muon suits, from its embeddings, heads and the rest."""

import gc
import itertools
import math
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from dsquant.fsdp import whole_matrices
from dsquant.optim.groups import Group, is_norm_or_bias
from dsquant.utils import log
from dsquant.utils.shapes import whole_shape

_HEADS = {"head", "classifier", "score", "qa_outputs"}
_ATTENTION = re.compile("multi|attn|attention")
_EMBEDDINGS = nn.Embedding, nn.EmbeddingBag
_CONTAINERS = nn.ParameterDict, nn.ParameterList
_FROZEN_BY_PYTHON = 1000  # Python 3.12 starts with some hundreds of frozen objects


def _size(param: torch.Tensor) -> int:
    return math.prod(whole_shape(param))


def split(given: Iterable[Any], model: nn.Module | None = None) -> list[Group]:
    """What an optimizer would take, as groups that all state "use_muon". Logs what it chose.

    A group that does not state it becomes up to two, with its other settings. Without `model`, the
    modules that own the parameters are searched for.
    """
    given = _entries(given)
    groups = given if not given or isinstance(given[0], dict) else [{"params": given}]
    groups = [{**group, "params": _entries(group["params"])} for group in groups]
    open_groups = [group for group in groups if group.get("use_muon") is None]
    params = [_tensor(entry) for group in open_groups for entry in group["params"]]
    kinds = _kinds([param for param in params if torch.is_tensor(param)], model)
    _announce(kinds)
    parted = []
    for group in groups:
        if group.get("use_muon") is not None:
            parted.append(group)
            continue
        halves: dict[bool, list[Any]] = {True: [], False: []}
        for entry in group["params"]:
            halves[kinds.get(_tensor(entry), "") is None].append(entry)
        kept = [half for half in halves.items() if half[1]] or [(False, [])]
        parted += [{**group, "params": entries, "use_muon": flag} for flag, entries in kept]
    return parted


def matrices(params: Sequence[torch.Tensor], model: nn.Module) -> set[torch.Tensor]:
    """Those that `split` would give to Muon."""
    return {param for param, kind in _kinds(params, model).items() if kind is None}


def trains(group: Group) -> bool:
    return any(_tensor(entry).requires_grad for entry in group["params"])


def _entries(params: Any) -> list[Any]:
    if isinstance(params, set):  # as in PyTorch: the ranks would disagree on the order
        raise TypeError("optimizer parameters need an ordered collection, such as a list")
    return [params] if torch.is_tensor(params) else list(params)


def _tensor(entry: Any) -> Any:
    return entry[1] if isinstance(entry, tuple) else entry  # from named_parameters()


def _kinds(
    params: Sequence[torch.Tensor], model: nn.Module | None
) -> dict[torch.Tensor, str | None]:
    """What each parameter is, in the log's words. A hidden matrix has None."""
    kinds: dict[torch.Tensor, str | None] = {}
    for param in params:
        whole_matrices.refuse_fsdp1(param)  # under which all would look like vectors
        dims = len(whole_shape(param))
        kinds[param] = "vectors" if dims < 2 else "convolutions" if dims > 3 else None
    if candidates := {param for param, kind in kinds.items() if kind is None and _size(param)}:
        for module in _owners(candidates) if model is None else model.modules():
            for kind, others in _not_hidden(module):
                # A tied head is both, and is called an embedding whichever is met first.
                for param in candidates.intersection(others):
                    kinds[param] = min(kind, kinds[param] or kind)
    return kinds


def _owners(params: set[torch.Tensor]) -> list[nn.Module]:
    """A parameter has no link to its modules, so look through all that are alive."""
    modules, owned = [], set[torch.Tensor]()
    for each in gc.get_objects():
        is_module = issubclass(type(each), nn.Module) and "_modules" in vars(each)
        if is_module and (own := params.intersection(nn.Module.parameters(each))):
            modules.append(each)
            owned |= own
    if owned != params and gc.get_freeze_count() > _FROZEN_BY_PYTHON:
        warnings.warn(
            "gc.freeze() may hide the model from Muon, which then takes embeddings and heads for "
            "hidden matrices. Pass the model itself in place of its parameters.",
            stacklevel=1,
        )
    return modules


def _not_hidden(module: nn.Module) -> Iterator[tuple[str, Iterable[torch.Tensor]]]:
    """Judges only by the module and what is below it, so that wrappers change nothing."""
    if isinstance(module, _EMBEDDINGS):
        yield "embeddings", module.parameters()
    if isinstance(module, nn.modules.conv._ConvNd):
        yield "convolutions", module.parameters()
    for name, param in module.named_parameters(recurse=False):
        if "embed" in name or name.endswith("_token"):
            yield "embeddings", [param]
        elif is_norm_or_bias(name, module, param):
            yield "vectors", [param]
    for name, child in module.named_children():
        if name in _HEADS or (name.endswith("_head") and not _ATTENTION.search(name)):
            yield "heads", child.parameters()
        elif "embed" in name and (hasattr(child, "weight") or isinstance(child, _CONTAINERS)):
            yield "embeddings", child.parameters()
    if (head := _unnamed_head(module)) is not None:
        yield "heads", head.parameters()


def _unnamed_head(module: nn.Module) -> nn.Module | None:
    """The last linear layer, if it has an output for each row of the largest embedding."""
    below = list(module.modules())
    tables = [(m.num_embeddings, m.embedding_dim) for m in below if isinstance(m, _EMBEDDINGS)]
    linears = [each for each in below if isinstance(each, nn.Linear)]
    tokens, width = max(tables, default=(0, 0))
    # With as many tokens as the model is wide, a hidden layer would fit too.
    return linears[-1] if linears and linears[-1].out_features == tokens != width else None


def _announce(kinds: dict[torch.Tensor, str | None]) -> None:
    sizes = sorted(
        (kind or "", _size(param)) for param, kind in kinds.items() if param.requires_grad
    )
    if not sizes or (torch.distributed.is_initialized() and torch.distributed.get_rank()):
        return
    counts = {}
    for kind, members in itertools.groupby(sizes, key=lambda pair: pair[0]):
        elements = [size for _, size in members]
        counts[kind] = f"{len(elements)} of {sum(elements):,} elements"
    hidden = counts.pop("", "none")
    others = ", ".join(f"{kind} ({count})" for kind, count in counts.items())
    log.announce(f"Muon takes the hidden matrices ({hidden}), and AdamW {others or 'nothing'}")

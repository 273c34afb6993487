"""The peers' optimizers, which a machine need not have."""

import importlib
from collections.abc import Callable
from typing import Any

import torch

Factory = Callable[..., torch.optim.Optimizer]


def peer(path: str, **settings: Any) -> Factory:
    module, _, name = path.rpartition(".")

    def build(params: Any, **others: Any) -> torch.optim.Optimizer:
        return getattr(importlib.import_module(module), name)(params, **settings, **others)

    return build


def unless_a_peer_fails(name: str, call: Callable[[], Any]) -> Any:
    """None if a peer is missing or fails, which is said. A failure of dsquant's is raised."""
    try:
        return call()
    except Exception as error:
        if name.startswith("dsquant"):
            raise
        print(f"{name} is left out: {error!r:.200}", flush=True)
        return None

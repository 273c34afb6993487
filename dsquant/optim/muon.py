"""Muon for a model's hidden matrices, and AdamW for its other parameters."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed import ProcessGroup
from torch.optim.optimizer import ParamsT

from dsquant.config import SMALLEST_QUANTIZED, MuonSettings
from dsquant.errors import CheckpointError, ConfigError, UnsupportedError
from dsquant.fsdp import whole_matrices
from dsquant.kernels import rules
from dsquant.optim.adam import adam_moments, adam_scalars
from dsquant.optim.base import QuantizedOptimizer
from dsquant.optim.build.arguments import DEFAULT_BITS
from dsquant.optim.matrices import hidden, update
from dsquant.optim.matrices.schedule import Stack
from dsquant.optim.matrices.update import Contents, Work
from dsquant.optim.state.keeper import ParameterName, State
from dsquant.optim.step import checks
from dsquant.utils.shapes import whole_shape

_OF_ADAMW = {"adamw_lr": "lr", "adamw_betas": "betas", "adamw_eps": "eps"}


def replicas_of(model: nn.Module | None) -> ProcessGroup | None:
    """Not if DDP ignores some parameters, which may then differ between the ranks."""
    is_ddp = isinstance(model, nn.parallel.DistributedDataParallel)
    return model.process_group if is_ddp and not model.parameters_to_ignore else None  # type: ignore[union-attr,return-value]


class Muon(QuantizedOptimizer[MuonSettings]):
    """`torch.optim.Muon` with its momentum quantized, for a whole model. For a hidden matrix:

        m = momentum m + (1 - momentum) g
        u = m                                   (with nesterov, momentum m + (1 - momentum) g)
        w = (1 - lr weight_decay) w - lr factor(shape) NewtonSchulz(u)

    Each expert of a three-dimensional stack is a matrix. Embeddings, heads, convolutions and
    vectors go into groups of their own, which take `AdamW`'s step.

    Args:
        params: As in PyTorch, or a model. One that DDP has wrapped brings its `process_group`.
        lr, weight_decay, momentum, nesterov, ns_coefficients, eps, ns_steps, adjust_lr_fn: As in
            PyTorch.
        bits: 8 or 32. Only a group that takes AdamW's step may have 4.
        use_muon: True or False decides for all parameters, and as a group's key for that group's.
        adamw_lr, adamw_betas, adamw_eps: The `lr`, `betas` and `eps` of AdamW's groups, unless a
            group has its own. Without `adamw_lr` they take `lr`.
        process_group: Under DDP, the ranks whose parameters and gradients are the same. They then
            share the work, which each would otherwise repeat. A DTensor brings its own ranks.

    `QuantizedOptimizer` describes the other keywords.
    """

    _schema = MuonSettings

    def __init__(
        self,
        params: ParamsT | nn.Module,
        lr: float | torch.Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        bits: int = DEFAULT_BITS,
        use_muon: bool | None = None,
        adamw_lr: float | None = None,
        adamw_betas: tuple[float, float] = (0.9, 0.95),
        adamw_eps: float = 1e-8,
        process_group: ProcessGroup | None = None,
        master_bits: int = 16,
        seed: int = 0,
        maximize: bool = False,
        paged: bool | None = None,
        gradient_release: bool = False,
        min_8bit_size: int = SMALLEST_QUANTIZED,
        **compatibility: object,
    ) -> None:
        named = dict(locals())
        del named["process_group"]
        model = params if isinstance(params, nn.Module) else None
        self.process_group = process_group or replicas_of(model)
        if not (process_group is None or isinstance(process_group, ProcessGroup)):
            raise ConfigError(f"Muon: process_group should be a ProcessGroup: {process_group!r}")
        self.partitions: dict[torch.Tensor, Contents] = {}  # an engine describes its flat tensors
        if "betas" in compatibility:
            raise ConfigError(
                "Muon has no betas. Give momentum, and adamw_betas for AdamW's groups."
            )
        params = params.parameters() if isinstance(params, nn.Module) else params
        if use_muon is None and not isinstance(params, torch.Tensor):
            params = hidden.split(params, model)  # all groups at once: one search, one log line
        super().__init__(params, named, compatibility)
        if self.options.gradient_release:
            raise ConfigError(
                "Muon: gradient_release is not supported, since the ranks share out the matrices "
                "of a whole step. Remove it."
            )

    def __setstate__(self, state: State) -> None:
        super().__setstate__(state)
        vars(self).setdefault("process_group", None)  # a copy does all the work itself
        vars(self).setdefault("partitions", {})

    @classmethod
    def moments_of(cls, group: Mapping[str, Any]) -> tuple[rules.Moment, ...]:
        return (
            rules.MUON.moments if group.get("use_muon", True) else adam_moments(rules.ADAMW, group)
        )

    def add_param_group(self, param_group: State) -> None:
        """As in PyTorch, but a group that does not state "use_muon" may become two."""
        stated = {"use_muon": self.defaults["use_muon"], **param_group}
        count = len(self.param_groups)
        try:
            for group in hidden.split([stated]):
                self._add_one_group(group)
        except Exception:
            del self.param_groups[count:]
            raise

    def _add_one_group(self, group: State) -> None:
        if not isinstance(group["use_muon"], bool):
            raise ConfigError(f"Muon: use_muon should be True or False, not {group['use_muon']!r}")
        for theirs, ours in () if group["use_muon"] else _OF_ADAMW.items():
            if (value := group.get(theirs, self.defaults[theirs])) is not None:
                group[ours] = value if theirs in group else group.get(ours, value)
        super().add_param_group(group)
        for key in _OF_ADAMW:
            del group[key]

    def _check_parameter(self, param: torch.Tensor, group: State, name: ParameterName) -> None:
        if group["use_muon"]:
            self._check_matrix(param, name, group.get("master_bits", 16))
        super()._check_parameter(param, group, name)

    def _check_matrix(self, param: torch.Tensor, name: ParameterName, master_bits: int) -> None:
        whole_matrices.check(param, name)
        if len(whole_shape(param)) < 2 and param not in self.partitions:
            raise ConfigError(
                f"Muon needs matrices, and {name} has shape {whole_shape(param)}. Give it a "
                'group with "use_muon": False, or leave use_muon out.'
            )
        if self.options.paged and master_bits > 16:
            raise UnsupportedError("Muon cannot page the corrections of master_bits. Remove one.")

    def _loaded_groups(self, state_dict: State) -> list[State]:
        """Other optimizers have a "momentum_buffer" too, with another scale or layout."""
        groups = super()._loaded_groups(state_dict)
        pairs = zip(state_dict["param_groups"], self.param_groups, strict=True)
        for number, (saved, ours) in enumerate(pairs):
            if (saved.get("use_muon", True) and "ns_coefficients" in saved) != ours["use_muon"]:
                raise CheckpointError(
                    f"group {number} has use_muon={ours['use_muon']}, and was saved by another "
                    "rule. Muon loads its own state and torch.optim.Muon's, with the same groups."
                )
        return [
            {**a, "use_muon": b["use_muon"]} for a, b in zip(groups, self.param_groups, strict=True)
        ]

    def _update_rule(self, settings: MuonSettings, step: int) -> tuple[rules.Rule, rules.Scalars]:
        return rules.ADAMW, adam_scalars(settings, step)

    def _plan(
        self, settings: MuonSettings, params: list[torch.Tensor], grads: list[Any]
    ) -> Callable[[], None]:
        if not settings.use_muon:
            return super()._plan(settings, params, grads)
        states, works = [], []
        for param in params:
            self._check_matrix(param, ParameterName(self.param_groups, param), settings.master_bits)
            grad = checks.checked_gradient(param, self.param_groups)
            state, job = self.job_for(param, grad, settings)
            states.append(state)
            works.append(Work(job, int(state["step"].item()) + 1, self._contents_of(param)))

        def run() -> None:
            update.update(works, settings, self.options.paged)
            for param, state in zip(params, states, strict=True):
                self.set_state(param, state)["step"] += 1

        return run

    def _contents_of(self, param: torch.Tensor) -> Contents:
        if param in self.partitions:
            return self.partitions[param]
        ranks, cuts = whole_matrices.locate(param, self.process_group)
        return Contents(ranks, (Stack.of(param.shape, cuts),))

"""The training recipe's engine, under FSDP2, HSDP, FSDP1 and DDP."""

import contextlib
import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from dsquant.cli.train import training_state
from dsquant.cli.train.fsdp_settings import Settings
from dsquant.errors import ConfigError
from dsquant.fsdp.dtensors import gathered, local
from dsquant.fsdp.loading import RowKeeper
from dsquant.hf import model_tensors
from dsquant.kernels.backends import fastest_device
from dsquant.optim.build import registry
from dsquant.utils.ranks import local_rank

DTYPES = {"fp32": None, "bf16": torch.bfloat16, "pure_bf16": torch.bfloat16, "fp16": torch.float16}
_FP16_LOSS_SCALE = 2.0**12
_STEPS_TO_DOUBLE_THE_SCALE = 1000


def start_ranks(config: Settings, share_gpu: bool) -> None:
    kind = fastest_device().type
    backend = dist.get_default_backend_for_device(kind)
    if kind != "cpu":
        torch.accelerator.set_device_index(local_rank(needs_gpu=True))
        pair = f"{kind}:{'gloo' if share_gpu else backend}"
        if share_gpu:
            backend = pair  # a mesh would swap plain "gloo" for NCCL
        # Offloaded DTensors need a CPU backend. Given one, FSDP1 mislabels its shards' device.
        if config.cpu_offload and config.strategy != "fsdp1":
            backend = f"cpu:gloo,{pair}"
    if not dist.is_initialized():
        dist.init_process_group(backend)


def row_keeper(config: Settings) -> RowKeeper | None:
    if config.strategy not in ("fsdp2", "hsdp"):
        return None
    shards = dist.get_world_size() // _replicas(config, dist.get_world_size())
    return RowKeeper(dist.get_rank() % shards, shards)


@dataclass
class _Progress:
    loss_scale: float
    updates: int = 0
    updates_at_this_scale: int = 0


class FSDPTrainer:
    SET_BY: ClassVar = {"the batch size": "batch_size, or micro_batch_size and accumulation_steps"}

    def __init__(
        self,
        model: Module,
        blocks: Sequence[Module],
        config: Settings,
        rows: RowKeeper | None = None,
    ) -> None:
        """Each of `blocks` becomes an FSDP unit, and the rest of the model one more.

        `rows` has the weights of a model that was left empty.
        """
        ranks, self.device = dist.get_world_size(), fastest_device()
        if self.device.type != "cpu":
            self.device = torch.device(self.device.type, torch.accelerator.current_device_index())
        self.micro_batch_size: int = config.micro_batch_size
        self.accumulation_steps = config.accumulation_on(ranks)
        self._module, self.dtype = model, DTYPES[config.precision] or torch.float32
        self._config, self._replicas = config, _replicas(config, ranks)
        if config.precision == "pure_bf16":
            for param in model.parameters():  # not the buffers: rotary embeddings need float32
                if param.requires_grad:
                    param.data = param.data.bfloat16()
        if config.strategy == "ddp":
            self.model = _ddp(model, config, self.device)
        elif config.strategy == "fsdp1":
            self.model = _fsdp1(model, blocks, config, self.device)
        else:
            self.model = _fsdp2(model, blocks, config, self.device, self._replicas)
            if rows:
                rows.fill(model, torch.device("cpu") if config.cpu_offload else self.device)
        self._parameters = [param for param in self.model.parameters() if param.requires_grad]
        self.optimizer: torch.optim.Optimizer = registry.build(
            config.optimizer, self._parameters, self.model
        )
        self._peak_rates = [group["lr"] for group in self.optimizer.param_groups]  # Muon has two
        self.fixed_settings: dict[str, Any] = {
            "precision": config.precision,
            "warmup_steps": config.warmup_steps,
            "optimizer.params.groups": (config.optimizer.get("params") or {}).get("groups"),
        }
        self._releases_gradients = config.releases_gradients()
        self._progress = _Progress(_FP16_LOSS_SCALE if config.precision == "fp16" else 1.0)
        self._schedule_next_update()

    def step(self, loss_of: Callable[[int], torch.Tensor]) -> bool:
        progress, count = self._progress, self.accumulation_steps
        for micro_step in range(count):
            # Under FSDP, deferring the reduction would keep whole gradients on every rank.
            defer = self._config.strategy == "ddp" and micro_step < count - 1
            with self.model.no_sync() if defer else contextlib.nullcontext():  # type: ignore[operator]
                (loss_of(micro_step) * (progress.loss_scale / count)).backward()
        if applied := self._unscale_and_clip():
            self.optimizer.step()
            progress.updates += 1
            self._schedule_next_update()
        self.optimizer.zero_grad()
        return applied

    def local_weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        named = self.model.named_parameters()
        return ((name, local(param.detach())) for name, param in named if param.requires_grad)

    def trainable_weights(self) -> dict[str, torch.Tensor]:
        shards = training_state.trainable(self.model, self.model.state_dict())
        return {name: shard.full_tensor().cpu() for name, shard in shards.items()}

    def whole_tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        with contextlib.ExitStack() as held:
            if isinstance(self.model, fsdp.FullyShardedDataParallel):
                held.enter_context(self.model.summon_full_params(self.model, writeback=False))
            elif isinstance(self.model, fsdp.FSDPModule):
                self.model.reshard()  # which a forward pass without a backward one has not done
            for name, tensor in model_tensors.distinct(self._module):
                whole = gathered(tensor.detach().to(self.device))
                yield name.replace("_fsdp_wrapped_module.", ""), whole

    def save(self, folder: Path) -> None:
        counters, adapters = asdict(self._progress), self._config.lora is not None
        training_state.save(folder, self.model, self.optimizer, counters, adapters)

    def load(self, folder: Path) -> None:
        counters, adapters = asdict(self._progress), self._config.lora is not None
        saved = training_state.load(folder, self.model, self.optimizer, counters, adapters)
        self._progress = _Progress(**saved)
        self._schedule_next_update()

    def _schedule_next_update(self) -> None:
        share = min((self._progress.updates + 1) / max(self._config.warmup_steps, 1), 1.0)
        for group, peak in zip(self.optimizer.param_groups, self._peak_rates, strict=True):
            group["lr"] = peak * share

    @torch.no_grad()
    def _unscale_and_clip(self) -> bool:
        """Return False, on every rank, if the gradients' norm is not finite."""
        limit, scale = self._config.gradient_clipping, self._progress.loss_scale
        scaling = self._config.precision == "fp16"
        if self._releases_gradients:  # the backward pass has made the update
            return True
        shards = [local(param.grad) for param in self._parameters if param.grad is not None]
        squares = torch.nn.utils.get_total_norm(shards).to(self.device, torch.float64).square()
        dist.all_reduce(squares)
        norm = math.sqrt(squares.item() / self._replicas) / scale
        if scaling:
            self._adjust_loss_scale(overflowed=not math.isfinite(norm))
        if not math.isfinite(norm):
            return False
        factor = (limit / norm if 0 < limit < norm else 1.0) / scale
        if shards and factor != 1:
            torch._foreach_mul_(shards, factor)
        return True

    def _adjust_loss_scale(self, overflowed: bool) -> None:
        progress = self._progress
        if overflowed and progress.loss_scale <= 1:
            raise ConfigError("the gradients overflow fp16 at any loss scale; use precision bf16")
        progress.updates_at_this_scale += 1
        if overflowed or progress.updates_at_this_scale == _STEPS_TO_DOUBLE_THE_SCALE:
            progress.loss_scale *= 0.5 if overflowed else 2
            progress.updates_at_this_scale = 0


def _replicas(config: Settings, ranks: int) -> int:
    """How many ranks hold each weight."""
    if config.strategy != "hsdp":
        return ranks if config.strategy == "ddp" else 1
    size = config.shard_size or int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
    if ranks % size:
        raise ConfigError(f"shard_size {size} does not divide the {ranks} rank(s)")
    return ranks // size


def _ddp(model: Module, config: Settings, device: torch.device) -> Module:
    if dtype := DTYPES[config.precision]:
        model.forward = torch.autocast(device.type, dtype)(model.forward)
    devices = None if device.type == "cpu" else [device]
    return DistributedDataParallel(model.to(device), devices, gradient_as_bucket_view=True)


def _fsdp2(
    model: Module, blocks: Sequence[Module], config: Settings, device: torch.device, replicas: int
) -> Module:
    shards = dist.get_world_size() // replicas
    mesh = (
        init_device_mesh(device.type, (replicas, shards), mesh_dim_names=("replicate", "shard"))
        if config.strategy == "hsdp"
        else init_device_mesh(device.type, (shards,))
    )
    precision = fsdp.MixedPrecisionPolicy(DTYPES[config.precision], reduce_dtype=torch.float32)
    offload = (
        fsdp.CPUOffloadPolicy(pin_memory=device.type != "cpu")
        if config.cpu_offload
        else fsdp.OffloadPolicy()
    )
    for module in (*blocks, model):
        fsdp.fully_shard(module, mesh=mesh, mp_policy=precision, offload_policy=offload)
    return model


def _fsdp1(
    model: Module, blocks: Sequence[Module], config: Settings, device: torch.device
) -> Module:
    dtype = DTYPES[config.precision]
    wrapped = fsdp.FullyShardedDataParallel(
        model,
        auto_wrap_policy=fsdp.wrap.CustomPolicy(set(blocks).__contains__),
        mixed_precision=fsdp.MixedPrecision(dtype, reduce_dtype=torch.float32) if dtype else None,
        # Offload pins the shards, which needs a GPU. Without one they are on the CPU anyway.
        cpu_offload=fsdp.CPUOffload(config.cpu_offload and device.type != "cpu"),
        use_orig_params=config.use_orig_params,
        device_id=device,
    )
    if config.cpu_offload and dist.get_world_size() == 1:
        # A lone rank's parameters move to their pinned copy only when they are first resharded,
        # which would drop whatever a resume had loaded before.
        for unit in wrapped.fsdp_modules(wrapped):
            with unit.summon_full_params(unit, recurse=False, writeback=False):
                pass
    return wrapped

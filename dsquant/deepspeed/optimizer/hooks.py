"""The steps of DeepSpeed's set-up that put a dsquant optimizer into an engine."""

import weakref
from collections.abc import Mapping
from typing import Any

import deepspeed
import torch

from dsquant import kernels
from dsquant.deepspeed import compat, internals, patching
from dsquant.deepspeed.config import block
from dsquant.deepspeed.internals import swapper_of
from dsquant.deepspeed.optimizer import muon, parking, stock, universal_guard
from dsquant.deepspeed.optimizer.refusals import refuse_unsupported
from dsquant.deepspeed.parallel import set_up as parallel
from dsquant.deepspeed.patching import Method, Patches
from dsquant.errors import ConfigError
from dsquant.optim.base import QuantizedOptimizer
from dsquant.optim.build import registry, replace
from dsquant.optim.memory import format_bytes
from dsquant.optim.state import master_weights
from dsquant.optim.state.placement import place
from dsquant.utils import log

PATCHES = Patches(
    when=internals.is_joined,
    needs={
        "Engine": "_config basic_optimizer client_optimizer client_lr_scheduler",
        "Stage3": "fp32_partitioned_groups_flat fp16_partitioned_groups_flat_numel "
        "sub_group_to_group_id _clear_fp32_optimizer_param_groups",
        "Stages1And2": "_hp_optimizer_states_linked _lazy_init_hp_params_optimizer_state",
    },
)


def _named_in_config(engine: Any) -> bool:
    return registry.is_ours(engine._config.optimizer_name)


def _built_from_config(engine: Any) -> Mapping[str, Any] | None:
    """The "optimizer" block that we are to build, if any."""
    return None if engine.client_optimizer else stock.block_to_build(engine.config)


@PATCHES.wraps("Engine._do_sanity_check")
def _check(original: Method, engine: Any) -> None:
    """Refuses what cannot work, before the engine casts, moves or partitions the model."""
    request, client = block.read_optimizer(engine.config), engine.client_optimizer
    if _named_in_config(engine):
        _refuse_release(registry.check(engine.config["optimizer"]))
    if _built_from_config(engine) or (client and (request or _named_in_config(engine))):
        refuse_unsupported(engine)
    elif request and deepspeed.comm.get_rank() == 0:
        log.announce("this engine has no optimizer, so there is no state to quantize")
    if isinstance(client, torch.optim.Optimizer):
        _check_client(engine, client)
    original(engine)


def _check_client(engine: Any, client: torch.optim.Optimizer) -> None:
    request = block.read_optimizer(engine.config)
    if isinstance(client, QuantizedOptimizer):
        makes_masters = engine.zero_optimization() or engine.get_data_types()[0] != torch.float32
        if any(client.state.values()) and makes_masters:
            raise ConfigError(
                "the optimizer passed to deepspeed.initialize already has state, which DeepSpeed "
                "would drop. Pass a new one, and resume with engine.load_checkpoint."
            )
        _refuse_release(client)
        refuse_unsupported(engine)
    elif _named_in_config(engine):
        raise ConfigError(
            f"the config names {engine.config['optimizer']['type']}, but the "
            f"{type(client).__name__} passed to deepspeed.initialize would replace it. "
            "Remove one of the two."
        )
    if request:
        replace.check(client, request, stock.COUNTERPARTS)


def _refuse_release(optimizer: QuantizedOptimizer[Any]) -> None:
    if optimizer.options.gradient_release:
        raise ConfigError(
            "gradient_release does not work under DeepSpeed, which reduces, scales and clips "
            "gradients after the backward pass. Remove it, or use FSDP2."
        )


@PATCHES.wraps("Engine._is_supported_optimizer")
def _knows_name(original: Method, engine: Any, optimizer_name: str) -> bool:
    """DeepSpeed would refuse the DSQuant names."""
    return bool(_built_from_config(engine)) or original(engine, optimizer_name)


@PATCHES.wraps("Engine._configure_basic_optimizer")
def _build_by_name(original: Method, engine: Any, model_parameters: Any) -> Any:
    """Builds the config's optimizer if it has a DSQuant name, or the block asks to quantize it."""
    if not (ours := _built_from_config(engine)):
        return original(engine, model_parameters)
    stock.warn_of_clipping(engine)
    optimizer = registry.build(ours, model_parameters, engine.module)
    if request := block.read_optimizer(engine.config):
        replace.quantize(optimizer, request, engine.module)
    _accept(engine, optimizer)
    return optimizer


@PATCHES.wraps("Engine._configure_optimizer")
def _set_up(original: Method, engine: Any, client_optimizer: Any, model_parameters: Any) -> None:
    """Quantizes the script's optimizer before ZeRO takes it, and then adopts ZeRO's tensors."""
    client, parameters = client_optimizer, model_parameters
    if callable(client) and not isinstance(client, torch.optim.Optimizer):
        client = client(parameters)
        _check_client(engine, client)
    if client is not None and (request := block.read_optimizer(engine.config)):
        stock.warn_of_clipping(engine, client)
        scheduler = engine.client_lr_scheduler
        scheduled = scheduler is not None and not callable(scheduler)
        replace.quantize(client, request, engine.module, stock.COUNTERPARTS, scheduled)
    if isinstance(client, QuantizedOptimizer):
        _accept(engine, client)
    quantized = isinstance(client, QuantizedOptimizer) or _built_from_config(engine)
    _install_for_stage(engine, quantized)
    if quantized:
        parallel.prepare(engine, parameters)
    original(engine, client, parameters)
    parking.join(engine)
    muon.join(engine)
    if isinstance(engine.basic_optimizer, QuantizedOptimizer):
        _adopt_masters(engine, engine.basic_optimizer)
        parallel.finish(engine)
        _keep_views_current(engine.optimizer, engine.basic_optimizer)
        if engine.zero_optimization():
            universal_guard.install(engine.basic_optimizer)


def _accept(engine: Any, optimizer: torch.optim.Optimizer) -> None:
    compat.refuse_frozen_group(engine, optimizer)
    muon.prepare(engine, optimizer)
    internals.vouch_for(engine, optimizer)


def _install_for_stage(engine: Any, quantized: Any) -> None:
    if engine.zero_optimization():
        patching.install("ZeRO")
    elif quantized and engine.fp16_enabled():
        patching.install("fp16 without ZeRO")
    if quantized and (
        engine.zero_use_cpu_optimizer() or engine.bf16_master_weights_and_gradients()
    ):
        patching.install("offload, and bf16 master weights")
    if not engine.zero_optimization_partition_weights():
        return
    offloads = engine.zero_offload_optimizer(), engine.zero_offload_param()
    on_nvme = [offload is not None and offload.device == "nvme" for offload in offloads]
    if on_nvme[0]:
        patching.install("offload_optimizer to NVMe")
    if quantized and any(on_nvme):
        patching.install("the optimizer's state with NVMe")
    if quantized and engine.zero_use_cpu_optimizer():  # it is faster, with the same results
        patching.install_if_possible("the one-pass offloaded step")


def _adopt_masters(engine: Any, optimizer: QuantizedOptimizer[Any]) -> None:
    """Give each master tensor its own noise, and say what the state will take."""
    rank, ranks = internals.partition(engine)
    swapper, swapped = swapper_of(engine.optimizer), []
    size = elements = float32_size = 0
    backends = set()
    for position, (group, master, shape) in enumerate(internals.masters(engine)):
        optimizer.adopt(master, (group, position, rank), ranks)
        like = torch.empty(shape, dtype=master.dtype, device="meta")
        settings = optimizer.settings_of(group)
        smallest = optimizer.options.min_8bit_size
        moments = optimizer.moments_of(optimizer.param_groups[group])
        placement = place(like, moments, settings.bits, ranks, smallest)
        state_size = sum(placement.layout.nbytes(codec) for codec in placement.codecs)
        if correction := master_weights.correction_dtype(master, settings.master_bits):
            state_size += correction.itemsize * shape.numel()
        size += state_size
        elements += shape.numel()
        float32_size += 4 * shape.numel() * len(placement.codecs)
        backends.add(kernels.backend_for(master.device).NAME)
        if swapper and swapper.holds(master):
            swapped.append(state_size)
    if swapper:
        swapper.reserve(max(swapped, default=0))
    if engine.global_rank == 0 and elements:
        bits = "/".join(map(str, sorted({group["bits"] for group in optimizer.param_groups})))
        log.announce(
            f"{bits}-bit {type(optimizer).__name__} state takes {format_bytes(size)} on this rank "
            f"({size / elements:.2f} bytes per parameter) against {format_bytes(float32_size)} "
            f"in fp32; backend: {', '.join(sorted(backends))}"
            + (_describe_swapping(swapper, sum(swapped)) if swapper else "")
        )


def _describe_swapping(swapper: Any, size: int) -> str:
    if not size:
        return f"; none is on NVMe, since no sub-group has {format_bytes(swapper.min_aio_bytes)}"
    return (
        f"; {format_bytes(size)} of it is in {swapper.swap_folder}, swapped through "
        f"{format_bytes(swapper.buffer_bytes)} of buffers"
    )


def _keep_views_current(wrapper: Any, optimizer: QuantizedOptimizer[Any]) -> None:
    """A step replaces the moments that it converts, and ZeRO's slices must follow."""
    wrapper_ref = weakref.ref(wrapper)
    seen: list[weakref.ref[torch.Tensor]] = []

    def after_step(stepped: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        moments = [
            getattr(value, "codes", value)  # which assigning .data replaces
            for state in stepped.state.values()
            for value in state.values()
            if torch.is_tensor(value)
        ]
        if [id(ref()) for ref in seen] != list(map(id, moments)):
            seen[:] = map(weakref.ref, moments)
            internals.forget_state_views(wrapper_ref())

    if internals.keeps_state_views(wrapper):
        optimizer.register_step_post_hook(after_step)


@PATCHES.wraps("Engine.zero_nvme_offload_optimizer")
def _copies_swap_folder(original: Method, engine: Any) -> bool:
    """If true, a checkpoint would be a copy of the swap folder, which lacks the step counts."""
    return not swapper_of(engine.optimizer) and original(engine)

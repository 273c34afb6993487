"""The steps of DeepSpeed's set-up that dsquant joins. Other jobs pass through."""

import functools
import os
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import deepspeed
import torch

from dsquant import kernels
from dsquant.config import read_config
from dsquant.deepspeed import compat
from dsquant.deepspeed.checkpoints import save_and_load
from dsquant.deepspeed.config import block
from dsquant.deepspeed.config.misspellings import refuse_misspelt_keys
from dsquant.deepspeed.config.quoted import unquoted
from dsquant.deepspeed.nvme import optimizer_offload
from dsquant.deepspeed.nvme.optimizer_offload import swapper_of
from dsquant.deepspeed.optimizer import copy_back, parking, stock, universal_guard
from dsquant.deepspeed.optimizer.refusals import refuse_unsupported
from dsquant.deepspeed_import import check_version
from dsquant.errors import ConfigError
from dsquant.optim.base import QuantizedOptimizer
from dsquant.optim.build import registry, replace
from dsquant.optim.memory import format_bytes
from dsquant.optim.state import master_weights
from dsquant.optim.state.placement import place
from dsquant.utils import log

Method = Callable[..., Any]


@functools.cache
def install() -> None:
    check_version(deepspeed.__version__)
    compat.wrap_config_readers(_read_config, _parse_config)
    compat.wrap("check", _check)
    compat.wrap("knows_name", _knows_name)
    compat.wrap("build_by_name", _build_by_name)
    compat.wrap("set_up", _set_up)
    compat.wrap("copies_swap_folder", _copies_swap_folder)
    save_and_load.install()
    optimizer_offload.install()
    copy_back.install()
    parking.install()


def before_each_engine(callback: Callable[[Any], None]) -> None:
    """The callback may still replace `engine.config`, to give it a "dsquant" block."""

    def call_first(original: Method, engine: Any) -> None:
        callback(engine)
        original(engine)

    compat.wrap("check", call_first)


def _read_config(original: Method, source: Any) -> Any:
    return original(_read(source))


def _parse_config(original: Method, parsed: Any, config: Any, *args: Any, **kwargs: Any) -> None:
    config = _read(config)
    if isinstance(config, Mapping) and replace.is_asked_for(config):
        refuse_misspelt_keys(config, "the DeepSpeed config")
        config = unquoted(config)
    original(parsed, config, *args, **kwargs)


def _read(source: Any) -> Any:
    return unquoted(read_config(source)) if isinstance(source, str | os.PathLike) else source


def _named_in_config(engine: Any) -> bool:
    return registry.is_ours(compat.parsed_config(engine).optimizer_name)


def _built_from_config(engine: Any) -> Mapping[str, Any] | None:
    """The "optimizer" block that we are to build, if any."""
    return None if engine.client_optimizer else stock.block_to_build(engine.config)


def _check(original: Method, engine: Any) -> None:
    """This runs before the engine casts, moves or partitions the model."""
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


def _knows_name(original: Method, engine: Any, name: str) -> bool:
    return bool(_built_from_config(engine)) or original(engine, name)


def _build_by_name(original: Method, engine: Any, parameters: Any) -> Any:
    if not (ours := _built_from_config(engine)):
        return original(engine, parameters)
    optimizer = registry.build(ours, parameters, engine.module)
    if request := block.read_optimizer(engine.config):
        replace.quantize(optimizer, request, engine.module)
    compat.vouch_for(engine, optimizer)
    return optimizer


def _set_up(original: Method, engine: Any, client: Any, parameters: Any) -> None:
    if callable(client) and not isinstance(client, torch.optim.Optimizer):
        client = client(parameters)
        _check_client(engine, client)
    if client is not None and (request := block.read_optimizer(engine.config)):
        scheduler = engine.client_lr_scheduler
        scheduled = scheduler is not None and not callable(scheduler)
        replace.quantize(client, request, engine.module, stock.COUNTERPARTS, scheduled)
    if isinstance(client, QuantizedOptimizer):
        compat.vouch_for(engine, client)
    original(engine, client, parameters)
    parking.join(engine)
    if isinstance(engine.basic_optimizer, QuantizedOptimizer):
        _adopt_masters(engine, engine.basic_optimizer)
        _keep_views_current(engine.optimizer, engine.basic_optimizer)
        if engine.zero_optimization():
            universal_guard.install(engine.basic_optimizer)


def _adopt_masters(engine: Any, optimizer: QuantizedOptimizer[Any]) -> None:
    """Give each master tensor its own noise, and say what the state will take."""
    rank, ranks = compat.partition(engine)
    swapper, swapped = swapper_of(engine.optimizer), []
    size = elements = float32_size = 0
    backends = set()
    for position, (group, master, shape) in enumerate(compat.masters(engine)):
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
            compat.forget_state_views(wrapper_ref())

    if compat.keeps_state_views(wrapper):
        optimizer.register_step_post_hook(after_step)


def _copies_swap_folder(original: Method, engine: Any) -> bool:
    """Saving and loading ask this. Our swapper's checkpoints are ordinary ones."""
    return not swapper_of(engine.optimizer) and original(engine)

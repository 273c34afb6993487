"""`torch.simgpu`: as much of `torch.cuda` as the engines call."""

import contextlib
import types

import torch
from torch import accelerator

from tests.simulated_gpu import NAME

Stream, Event = torch.Stream, torch.Event
current_device = accelerator.current_device_index
current_stream = accelerator.current_stream
set_stream = accelerator.set_stream
synchronize = accelerator.synchronize
empty_cache = accelerator.empty_cache
memory_stats = accelerator.memory_stats
memory_allocated = memory_reserved = accelerator.memory_allocated
max_memory_allocated = max_memory_reserved = accelerator.max_memory_allocated
reset_peak_memory_stats = reset_max_memory_allocated = accelerator.reset_peak_memory_stats

generator = torch.Generator()
nvtx = types.SimpleNamespace()  # DeepSpeed 0.18 looks for its functions


def is_available():
    return True


is_initialized = is_bf16_supported = is_available


def _is_in_bad_fork():
    return False


is_current_stream_capturing = _is_in_bad_fork


def device_count():
    return 8


def _index(device):
    if device is None or isinstance(device, int):
        return current_device() if device is None else device
    return _index(torch.device(device).index)


def set_device(device):
    accelerator.set_device_index(_index(device))


def device(device):
    return accelerator.device_index(_index(device))


def default_stream(device=None):
    kind = int(torch._C._autograd.DeviceType.PrivateUse1)
    return Stream(stream_id=0, device_index=_index(device), device_type=kind)


@contextlib.contextmanager
def stream(chosen):
    chosen = chosen or current_stream()
    with device(chosen.device):
        before = current_stream()
        set_stream(chosen)
        try:
            yield
        finally:
            set_stream(before)


def get_device_capability(device=None):
    return 9, 0


def get_device_properties(device=None):
    return types.SimpleNamespace(name=NAME, major=9, minor=0, total_memory=80 * 2**30)


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]


def manual_seed(seed):
    generator.manual_seed(seed)


manual_seed_all, initial_seed = manual_seed, generator.initial_seed


def get_rng_state(device=None):
    return generator.get_state()


def set_rng_state(state, device=None):
    generator.set_state(state)


def _lazy_call(callback):
    callback()

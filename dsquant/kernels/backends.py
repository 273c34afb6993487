"""Which backend serves a device."""

import functools
import importlib
import os
import warnings
from importlib.util import find_spec
from typing import Any, cast

import torch

from dsquant.errors import ConfigError
from dsquant.formats.state import Codec
from dsquant.kernels import cpu, reference
from dsquant.kernels.cpu.build import BuildError
from dsquant.kernels.jobs import Backend

_NATIVE = {"cpu": "cpu", "cuda": "triton"}


def fastest_device() -> torch.device:
    """The machine's accelerator, without an index, if we have kernels for it; or else the CPU."""
    device = torch.accelerator.current_accelerator(check_available=True)
    return device if device and device.type in _NATIVE else torch.device("cpu")


def backend_for(device: torch.device) -> Backend:
    return _choose(device.type, os.environ.get("DSQUANT_BACKEND", ""))


def family_for(device: torch.device, family: str) -> list[Any]:
    """The modules that serve a family of weight formats on `device`, the fastest first."""
    return _family("reference" if device.type == "meta" else backend_for(device).NAME, family)


@functools.cache
def _family(backend: str, family: str) -> list[Any]:
    names = (f"dsquant.kernels.{folder}{family}" for folder in (f"{backend}.", "reference.", ""))
    return [importlib.import_module(name) for name in names if find_spec(name)]


@functools.cache
def _choose(device_type: str, requested: str) -> Backend:
    if requested not in ("", "reference", "triton"):
        raise ConfigError(f"DSQUANT_BACKEND must be 'reference', 'triton' or unset: {requested!r}")
    name = requested or _NATIVE.get(device_type)
    if name == "reference":
        return reference
    if name == "cpu":
        try:
            cpu.codec_library(Codec(8, signed=True))
        except BuildError as error:
            return _fall_back(str(error), "Install g++ or clang++ with OpenMP, or name it in CXX.")
        return cpu
    if name == "triton":
        if device_type == "cpu" and os.environ.get("TRITON_INTERPRET") != "1":
            raise ConfigError(
                "DSQUANT_BACKEND=triton takes CPU tensors only with TRITON_INTERPRET=1"
            )
        try:
            return cast(Backend, importlib.import_module("dsquant.kernels.triton"))
        except ImportError as error:
            return _fall_back(str(error), "Install Triton 3.6 or later.")
    return _fall_back(f"no kernel is written for {device_type!r} devices", "Use a CPU or CUDA.")


def _fall_back(cause: str, cure: str) -> Backend:
    warnings.warn(
        f"dsquant is using its reference backend, which is many times slower: {cause}. {cure} "
        "DSQUANT_BACKEND=reference silences this warning.",
        RuntimeWarning,
        stacklevel=2,
    )
    return reference

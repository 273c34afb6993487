"""The installed versions, against the ranges in dsquant's own metadata."""

import platform
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

import dsquant
from dsquant import hf
from dsquant.cli.doctor.findings import Finding
from dsquant.errors import UnsupportedError


def requirements() -> dict[str, Requirement]:
    """Those of the extras too. There are none if dsquant is on the path without being installed."""
    try:
        lines = metadata.requires("dsquant") or []
    except metadata.PackageNotFoundError:
        return {}
    return {each.name: each for each in map(Requirement, reversed(lines))}


def versions() -> Iterator[Finding]:
    where = f"{dsquant.__version__} in {Path(dsquant.__file__).parent}"
    yield Finding("ok", "dsquant", f"{where}, on Python {platform.python_version()}")
    if not (wanted := requirements()):
        detail = "dsquant is not installed, so the supported versions are unknown"
        yield Finding("warn", "versions", detail, "Run `pip install .` in its folder.")
        return
    yield from (version(wanted[name]) for name in sorted(wanted) if not wanted[name].marker)
    if (peft := version(wanted["peft"])).status == "ok":
        yield peft
    else:
        yield peft._replace(status="note", detail=f"{peft.detail}; only LoRA needs it")


def version(requirement: Requirement) -> Finding:
    name, supported = requirement.name, requirement.specifier
    cure = f"pip install '{name}{supported}'"
    try:
        found = metadata.version(name)
    except metadata.PackageNotFoundError:
        return Finding("FAIL", name, "not installed", cure)
    detail = f"{found} (supported: {supported})" if supported else found
    if supported.contains(found, prereleases=True):
        return Finding("ok", name, detail)
    return Finding("FAIL", name, detail, cure)


def transformers_imports() -> Iterator[Finding]:
    """It checks its own dependencies as it is imported."""
    try:
        hf.require_transformers("loading a model")
    except UnsupportedError as error:
        yield Finding("warn", "Hugging Face", *str(error).split(". ", 1))
    else:
        yield Finding("ok", "Hugging Face", "transformers imports")

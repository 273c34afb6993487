"""Carrying out a plan: the disk check, copying the other files, and the final rename."""

import os
import shutil
import uuid
from collections.abc import Callable, Collection
from pathlib import Path

from dsquant.checkpoint import manifest
from dsquant.checkpoint.convert.conversion import ConvertOptions, Plan
from dsquant.checkpoint.convert.large_files import BYTES_PER_FILE
from dsquant.checkpoint.torch_files import require_undamaged
from dsquant.errors import CheckpointError, ConfigError, DSQuantError
from dsquant.optim.memory import format_bytes
from dsquant.utils.files import atomically

Planner = Callable[[Path, ConvertOptions], Plan]

_TORCH_SUFFIXES = (".pt", ".pth")
_POINTERS = ("latest", "latest_universal")  # files that name the newest checkpoint beside them


def convert(
    source: Path, output: Path, options: ConvertOptions, planner: Planner, dry_run: bool
) -> None:
    """`source` is a checkpoint, or a folder whose `latest` names one. `output` will match."""
    try:
        _check_paths(source, output)
        tag = _newest_tag(source)
        folder = source / tag
        listing = manifest.Manifest.read(folder) if (folder / manifest.NAME).exists() else None
        if listing:
            listing.require_sizes(folder, listing.files)
        plan = planner(folder, options)
        copies = _other_files(folder, {*plan.replaced, manifest.NAME})
        if tag:
            copies += [f for f in source.iterdir() if f.is_file() and f.name not in _POINTERS]
        size = plan.size + sum(file.stat().st_size + BYTES_PER_FILE for file in copies)
        print(f"Input   {folder}: {plan.before}\nOutput  {output / tag}: {plan.after}")
        size += len(str(listing)) * 4 + 2 * BYTES_PER_FILE
        _check_disk(output, size, plan.scratch)
        if dry_run:
            return
        # Verify the old checksums, or the output's new ones would hide existing damage.
        if listing:
            listing.require_checksums(folder, manifest.checksums(folder, listing.files))
        for file in sorted({*_other_files(folder), *copies}):
            if file.suffix in _TORCH_SUFFIXES:  # DCP's reader checks its files entry by entry
                require_undamaged(file)
    except OSError as error:
        raise DSQuantError(f"cannot convert {source}: {error}") from error

    try:
        with atomically(output, uuid.uuid4().hex[:8]) as draft:
            (draft / tag).mkdir(parents=True)
            plan.write(draft / tag)
            for file in copies:
                copy = draft / file.relative_to(source)
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(file, copy)
            if listing:
                listing.files = manifest.sizes(draft / tag)
                listing.crc32 = manifest.checksums(draft / tag, listing.files)
                listing.write(draft / tag)
            if tag:
                (draft / _POINTERS[options.universal]).write_text(tag, encoding="utf-8")
            _check_paths(source, output)
    except OSError as error:
        raise DSQuantError(f"cannot write {output}: {error}") from error
    print(f"Wrote   {format_bytes(sum(file.stat().st_size for file in _other_files(output)))}")


def _check_paths(source: Path, output: Path) -> None:
    if not source.is_dir():
        raise ConfigError(f"{source} is not a folder")
    if os.path.lexists(output):
        raise ConfigError(f"{output} exists already. Name a new folder.")
    if output.resolve().is_relative_to(source.resolve()):
        raise ConfigError(f"{output} is inside the input, which is never changed")


def _newest_tag(source: Path) -> str:
    for pointer in (source / name for name in _POINTERS):
        if pointer.is_file():
            tag = pointer.read_text(encoding="utf-8", errors="replace").strip()
            if tag not in (entry.name for entry in source.iterdir() if entry.is_dir()):
                raise CheckpointError(f"{pointer} names {tag!r}, which is no folder beside it")
            return tag
    return ""


def _other_files(folder: Path, but: Collection[str] = ()) -> list[Path]:
    entries = [entry for entry in sorted(folder.iterdir()) if entry.name not in but]
    return [file for entry in entries for file in (entry, *entry.rglob("*")) if file.is_file()]


def _check_disk(output: Path, size: int, scratch: int) -> None:
    disk = next(parent for parent in output.resolve().parents if parent.exists())
    free, needed = shutil.disk_usage(disk).free, size + scratch
    print(
        f"Disk    {format_bytes(size)} for the output, {format_bytes(needed)} while converting; "
        f"{format_bytes(free)} free",
        flush=True,
    )
    if needed > free:
        raise DSQuantError(
            f"converting needs {format_bytes(needed)} in {disk}, which has {format_bytes(free)}"
        )

"""What offload to NVMe needs: libaio, DeepSpeed's op, locked memory and a folder."""

import os
import resource
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import psutil
import pydantic

from dsquant import config, optim
from dsquant.cli.doctor.findings import Finding, Status
from dsquant.errors import ConfigError
from dsquant.kernels import rules
from dsquant.optim.build import registry, replace
from dsquant.optim.memory import format_bytes
from dsquant.utils import swap_limits
from dsquant.weights.settings import read_weight_settings

LIBAIO_CURE = (
    "Install libaio-dev (apt) or libaio-devel (dnf) and a C compiler. For a copy elsewhere, set "
    "CFLAGS and LDFLAGS."
)
_LIBAIO_PROGRAM = "#include <libaio.h>\nint main(void) { return io_submit(0, 0, 0); }\n"
_IN_MEMORY = ("tmpfs", "ramfs")
_REMOTE = ("nfs", "nfs4", "cifs", "smb3", "lustre", "gpfs", "ceph", "beegfs", "9p")
# As in the configs that `dsquant plan` writes, for 8-bit AdamW.
_USUAL_SUB_GROUP = 10**8
_USUAL_LOCKED = swap_limits.locked_bytes(_USUAL_SUB_GROUP, sub_groups=3, moments=2, bits=8)


class _Offload(pydantic.BaseModel):
    """The defaults here and below are DeepSpeed's."""

    device: Literal["none", "cpu", "nvme"] = "none"
    nvme_path: Path | None = None
    pipeline_read: bool = False
    pipeline_write: bool = False
    buffer_count: config.Integer = 5
    buffer_size: config.Steps = 10**8


class _Zero(pydantic.BaseModel):
    sub_group_size: Annotated[config.Integer, pydantic.Field(ge=0)] = 10**9
    offload_optimizer: _Offload | None = None
    offload_param: _Offload | None = None


class _Block(pydantic.BaseModel, extra="forbid"):
    """Parsed here, since DeepSpeed's import may be broken."""

    optimizer: dict[str, Any] | None = None
    weights: dict[str, Any] | None = None


class _Config(pydantic.BaseModel):
    zero_optimization: _Zero | bool = False
    optimizer: dict[str, Any] = {}
    dsquant: _Block = _Block()


class Needs(NamedTuple):
    folders: list[Path]
    locked: int  # the most bytes that a rank locks in memory

    @property
    def status_if_missing(self) -> Status:
        """A missing requirement is a failure only for a job that swaps."""
        return "FAIL" if self.folders else "warn"


def read_needs(folders: list[Path], path: Path | None) -> Needs:
    if path is None:
        return Needs(folders, _USUAL_LOCKED)
    given = config.without_auto(config.read_config(path))
    for key in given:
        config.refuse_near_miss(key, ["dsquant"], str(path))
    values = config.parse(_Config, given, str(path))
    if values.dsquant.weights is not None:
        read_weight_settings(values.dsquant.weights, f"{path}: dsquant.weights")
    zero = values.zero_optimization if isinstance(values.zero_optimization, _Zero) else _Zero()
    state, locked, folders = _state(values, path), 0, list(folders)
    for key in ("offload_optimizer", "offload_param"):
        if (block := getattr(zero, key)) and block.device == "nvme":
            if block.nvme_path is None:
                raise ConfigError(f'{path}: {key} has "device": "nvme", and no "nvme_path"')
            folders.append(block.nvme_path)
            if key == "offload_param":
                locked += 2 * block.buffer_count * block.buffer_size
            else:
                sub_groups = 1 + block.pipeline_read + block.pipeline_write
                # With 0 each parameter is a sub-group, and the model is not known here.
                elements = zero.sub_group_size or _USUAL_SUB_GROUP
                locked += swap_limits.locked_bytes(elements, sub_groups, *state)
    return Needs(list(dict.fromkeys(folders)), locked or _USUAL_LOCKED)


def _state(values: _Config, path: Path) -> tuple[int, ...]:
    """For `locked_bytes`: the moments, their bits, and for DeepSpeed's Adam its other bytes."""
    name, block = values.optimizer.get("type"), values.dsquant.optimizer
    request = None if block is None else replace.read_block(block, f"{path}: dsquant.optimizer")
    if registry.is_ours(name):
        optimizer = registry.check(values.optimizer)
        stated = request.arguments if request else {}
        bits = stated.get("bits", optimizer.defaults["bits"])
        return len(optimizer.moments), rules.mean_bits(optimizer.moments, bits)
    if request is None:
        return 2, 32, 12  # the master and the gradient, which is held twice as it is read
    settings = values.optimizer.get("params")
    kind: Any = {"lion": optim.Lion, "sgd": optim.SGD}.get(str(name).lower(), optim.Adam)
    group = dict(settings) if isinstance(settings, dict) else {}
    match group.pop("betas", None):  # either the pair or each of them may be "auto"
        case [float(beta1), *_]:
            group["betas"] = [beta1]
    moments = kind.moments_of(group)
    return len(moments), rules.mean_bits(moments, request.bits)


def libaio(needs: Needs) -> Finding:
    compiler, cflags, ldflags = (os.environ.get(name, "") for name in ("CC", "CFLAGS", "LDFLAGS"))
    with tempfile.TemporaryDirectory() as scratch:
        try:
            command = shlex.split(f"{compiler or 'cc'} {cflags} -x c - {ldflags} -laio -o")
            command.append(os.path.join(scratch, "probe"))
            subprocess.run(command, input=_LIBAIO_PROGRAM.encode(), capture_output=True, check=True)
        except subprocess.CalledProcessError as error:
            cause = error.stderr.decode(errors="replace").partition("\n")[0]
        except (OSError, ValueError) as error:
            cause = str(error)
        else:
            return Finding("ok", "libaio", "its header and library are found")
    detail = f"offload to NVMe needs it, and a program that uses it does not build: {cause}"
    return Finding(needs.status_if_missing, "libaio", detail, LIBAIO_CURE)


def deepspeed(needs: Needs) -> Iterator[Finding]:
    """Look for the op without loading it, since loading may compile for minutes."""
    from dsquant.deepspeed import internals
    from dsquant.deepspeed.nvme import aio

    yield Finding("ok", "ZeRO", "DeepSpeed imports, and takes dsquant's hooks")
    builder = aio.AsyncIOBuilder()
    if internals.is_installed(builder):
        yield Finding("ok", "async_io op", "installed with DeepSpeed")
    elif not aio.is_available():
        yield Finding(
            needs.status_if_missing, "async_io op", "DeepSpeed cannot build it", LIBAIO_CURE
        )
    elif not shutil.which("ninja"):
        cure = "Activate the environment that DeepSpeed is in, or pip install ninja."
        yield Finding(
            needs.status_if_missing,
            "async_io op",
            "loading it needs ninja, which is not on PATH",
            cure,
        )
    elif (lock := internals.build_folder(builder) / "lock").exists():
        detail = f"a job would wait until {lock} is gone"
        yield Finding("warn", "async_io op", detail, "Unless a job is compiling it, remove that.")
    elif internals.is_built(builder):
        yield Finding("ok", "async_io op", f"compiled in {lock.parent}")
    else:
        detail = "not compiled yet; the first job that swaps takes a few minutes for that"
        yield Finding("note", "async_io op", detail)


def locked_memory(needs: Needs) -> Finding:
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    wanted = f"a rank that swaps locks up to {format_bytes(needs.locked)}"
    if limit == resource.RLIM_INFINITY:
        return Finding("ok", "locked memory", f"no limit; {wanted}")
    detail = f"the limit is {format_bytes(limit)}"
    if limit >= needs.locked:
        return Finding("ok", "locked memory", f"{detail}; {wanted}")
    try:
        swap_limits.require_lockable(limit + 2**20, "")
    except ConfigError:
        cure = (
            "Run `ulimit -l unlimited`; if that is refused, raise memlock in "
            "/etc/security/limits.conf, or give Docker --ulimit memlock=-1. Or lower "
            "sub_group_size and offload_param.buffer_size."
        )
        return Finding(needs.status_if_missing, "locked memory", f"{detail}, and {wanted}", cure)
    return Finding("ok", "locked memory", f"{detail}, and this user is exempt from it")


def swap_folder(folder: Path, size: int | None) -> Finding:
    """If the folder does not exist yet, its nearest existing parent is checked."""
    cure = "Choose an nvme_path on a local disk, with ext4 or XFS, that this user may write to."
    try:
        folder = folder.resolve()
        existing = next(path for path in (folder, *folder.parents) if path.exists())
        if not existing.is_dir():
            return Finding("FAIL", "swap folder", f"{existing} is not a folder", cure)
        swap_limits.require_writable(existing)
        free, system = shutil.disk_usage(existing).free, _file_system(existing)
    except (OSError, RuntimeError) as error:
        return Finding("FAIL", "swap folder", str(error), cure)
    detail = f"{folder}: writable with direct I/O, on {system}, {format_bytes(free)} free"
    if free < (size or 1):
        wanted = f", and {format_bytes(size)} are needed" if size else ""
        return Finding("FAIL", "swap folder", detail + wanted, "Make room, or choose another disk.")
    if system in _IN_MEMORY + _REMOTE:
        harm = "takes memory itself" if system in _IN_MEMORY else "goes over the network"
        return Finding("warn", "swap folder", f"{detail}; but {system} {harm}", cure)
    return Finding("ok", "swap folder", detail)


def _file_system(folder: Path) -> str:
    mounts = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    found = (mounts[path] for path in (folder, *folder.parents) if path in mounts)
    return str(next(found, "an unknown file system"))

"""A quantized moment on disk: a dict of plain tensors, a version and a layout.

Distributed checkpoints make the set of keys permanent, and their flattened form takes only
tensors, numbers and dicts. That is why the shape is a dict.
"""

from collections.abc import Mapping
from typing import Any

import torch

from dsquant.errors import CheckpointError
from dsquant.formats.state import BLOCK_SIZES, Codec, Encoded, Layout

# Version 2 gave a meaning to scales that version 1 never wrote, so both are read alike.
VERSION = 2
_KEYS = {"version", "layout", "codes", "scales"}


def pack(encoded: Encoded) -> dict[str, Any]:
    """The stored form, which shares the tensors."""
    codec, layout, codes, scales = encoded
    description = {
        "bits": codec.bits,
        "signed": codec.signed,
        "shape": {str(dim): size for dim, size in enumerate(layout.shape)},
        "block_size": layout.block_size,
        "row_dims": layout.row_dims,
    }
    return {"version": VERSION, "layout": description, "codes": codes, "scales": scales}


def unpack(packed: Mapping[str, Any], name: str) -> Encoded:
    """Check the stored form, since kernels trust it. Errors start with `name`."""
    version = packed.get("version")
    if isinstance(version, int) and version > VERSION:
        raise CheckpointError(
            f"{name} has format version {version}, and this dsquant reads up to {VERSION}. "
            "Upgrade dsquant."
        )
    if version not in range(1, VERSION + 1) or packed.keys() != _KEYS:
        raise CheckpointError(
            f"{name} is not a dsquant state: it has version {version!r} and the keys "
            f"{sorted(map(str, packed))}, not version 1 to {VERSION} and {sorted(_KEYS)}"
        )
    codec, layout = _parse_layout(packed["layout"], name)
    for key, shape, dtype in (
        ("codes", layout.codes_shape(codec), torch.uint8),
        ("scales", layout.scales_shape(codec), torch.float32),
    ):
        tensor = packed[key]
        found = (tuple(tensor.shape), tensor.dtype) if torch.is_tensor(tensor) else type(tensor)
        if found != (shape, dtype):
            raise CheckpointError(
                f"{name}: its layout needs {key} of {(shape, dtype)}, not {found}"
            )
    return Encoded(codec, layout, packed["codes"], packed["scales"])


def read_moment(saved: Any, name: str) -> tuple[Encoded | torch.Tensor, tuple[int, ...]]:
    """A stored moment, quantized or as floats, and its shape."""
    if isinstance(saved, Mapping):
        encoded = unpack(saved, name)
        return encoded, encoded.layout.shape
    if torch.is_tensor(saved) and saved.is_floating_point():
        return saved, tuple(saved.shape)
    found = saved.dtype if torch.is_tensor(saved) else type(saved).__name__
    raise CheckpointError(f"{name} should be floats or a dsquant state, not {found}")


def check_scales(encoded: Encoded, name: str) -> None:
    """No encoder writes a scale that is negative, not finite or out of order."""
    scales = encoded.scales
    if not (scales.isfinite() & (scales >= 0) & (scales <= scales[..., -1:])).all():
        raise CheckpointError(f"{name} is damaged: it holds scales that no encoder writes")


def _parse_layout(fields: Any, name: str) -> tuple[Codec, Layout]:
    try:
        shape = tuple(fields["shape"][str(dim)] for dim in range(len(fields["shape"])))
        bits, signed = fields["bits"], fields["signed"]
        block_size, row_dims = fields["block_size"], fields["row_dims"]
        valid = (
            all(type(number) is int and number >= 0 for number in (bits, row_dims, *shape))
            and bits in BLOCK_SIZES
            and type(signed) is bool
            and min(1, len(shape)) <= row_dims <= max(len(shape) - 1, min(1, len(shape)))
        )
        if valid:
            return Codec(bits, signed), Layout(shape, block_size, row_dims)
    except (ValueError, KeyError, TypeError):
        pass
    raise CheckpointError(f"{name} has a layout that cannot be read: {fields!r}")

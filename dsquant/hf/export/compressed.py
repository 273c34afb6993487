"""Writing compressed-tensors, in the weight-only schemes that vLLM lists.

A model gets one scheme, since vLLM fuses neighbouring projections into one matrix.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from dsquant.config import require_known
from dsquant.errors import ConfigError, UnsupportedError
from dsquant.formats.packing import Packing, Parts
from dsquant.hf.export.stored_names import StoredNames
from dsquant.weights.quantize import slot_packing
from dsquant.weights.selection import Patterns, candidates, select_weights
from dsquant.weights.slots import Slot, layer_name

FORMATS = ("int8_zp", "int4_zp", "mxfp4")
_GROUP_SIZES = (32, 64, 128)
_FUSED = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")


def layers(
    model: Any, names: StoredNames, packed: Mapping[str, Packing], exclude: Patterns
) -> dict[str, Slot]:
    """Those to be written packed. Of a quantized model, the experts, and what is packed now."""
    is_multimodal = model.config.get_text_config() is not model.config
    slots, text = {}, set((model.get_decoder() if is_multimodal else model).modules())
    for name, slot in select_weights(model, None, exclude).items():
        if slot.module not in text or (packed and name not in packed and not slot.is_stack):
            continue
        is_plain = slot.is_stack or type(slot.module) is nn.Linear
        if is_plain and names.pieces(slot.parameter_name(name)):
            slots[name] = slot
        elif slot.is_stack:
            raise UnsupportedError(
                f"checkpoints hold {name} as one stack, which compressed-tensors cannot describe. "
                "Export to bf16, or exclude the experts."
            )
    for name, slot in candidates(model):
        if slot.is_stack and name not in slots and names.pieces(name):
            raise ConfigError(
                f"transformers opens {name} only compressed, so it cannot be excluded"
            )
        parent, _, own = name.rpartition(".")
        for other in (f"{parent}.{each}" for group in _FUSED if own in group for each in group):
            if other in slots and name not in slots:
                raise ConfigError(f"vLLM fuses {name} with {other}, so exclude both or neither")
    if not slots:
        raise UnsupportedError(f"{type(model).__name__} has no Linear to compress. Export to bf16.")
    return slots


def _matrix(packing: Any) -> Any:
    return getattr(packing, "matrix", packing)


def _scheme(packing: Any, has_experts: bool) -> dict[str, Any] | None:
    """The `weights` of a config group. None if transformers or vLLM could not open it."""
    common = {"symmetric": True, "strategy": "group", "dynamic": False}
    if packing.format == "mxfp4":
        is_plain = (packing.method, packing.rotation) == ("search", "identity")
        fields = {"type": "float", "num_bits": 4, "group_size": 32, "scale_dtype": "torch.uint8"}
        return common | fields if is_plain and not (packing.activations or has_experts) else None
    if packing.format not in FORMATS or packing.order_rows is not None or packing.group_dim != 1:
        return None
    if has_experts and not packing.symmetric:
        return None
    fields = common | {"type": "int", "num_bits": packing.bits, "symmetric": packing.symmetric}
    if packing.group_size in _GROUP_SIZES:
        return fields | {"group_size": packing.group_size}
    return fields | {"strategy": "channel"} if packing.group_size == packing.shape[1] else None


def as_they_are(slots: Mapping[str, Slot], packed: Mapping[str, Packing]) -> dict[str, Packing]:
    """The layers' own packings if one scheme describes them all, or else none."""
    if slots.keys() - packed.keys():
        return {}
    matrices = {name: _matrix(packed[name]) for name in slots}
    has_experts = any(slot.is_stack for slot in slots.values())
    kinds = [(_scheme(each, has_experts), each.dtype) for each in matrices.values()]
    return matrices if all(kind[0] and kind == kinds[0] for kind in kinds) else {}


def rounded(
    slots: Mapping[str, Slot],
    format: str,
    group_size: int | None,
    symmetric: bool | None,
    dtype: torch.dtype,
) -> dict[str, Packing]:
    require_known([format], FORMATS, "compressed-tensors", "format")
    if group_size not in (None, *_GROUP_SIZES):
        raise ConfigError(f"group_size={group_size!r}: vLLM takes {_GROUP_SIZES}")
    has_experts = any(slot.is_stack for slot in slots.values())
    if symmetric is None and format != "mxfp4":
        symmetric = has_experts or format == "int8_zp"
    options = {} if symmetric is None else {"symmetric": symmetric}
    packings = {
        name: slot_packing(name, slot, format, group_size, dtype, **options)
        for name, slot in slots.items()
    }
    if not (matrices := as_they_are(slots, packings)):
        raise ConfigError("transformers and vLLM open experts only as symmetric integers")
    return matrices


def describe(model: Any, names: StoredNames, packings: Mapping[str, Packing]) -> dict[str, Any]:
    """The `quantization_config`. `ignore` has the model's names, and for vLLM the stored ones."""
    first = next(iter(packings.values()))
    format = "mxfp4-pack-quantized" if first.format == "mxfp4" else "pack-quantized"
    ignored = set()
    for name, tensor in model.state_dict().items():
        if name.endswith(".weight") and tensor.dim() == 2 and layer_name(name) not in packings:
            stored = () if name in names.joined else names.reverted({name: tensor.to("meta")})
            ignored |= set(map(layer_name, (name, *stored)))
    group = {"targets": ["Linear"], "weights": _scheme(first, False), "format": format}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": format,
        "config_groups": {"group_0": group},
        "ignore": sorted(ignored),
    }


def tensors(name: str, packing: Any, parts: Parts) -> Iterator[tuple[str, Tensor]]:
    """`name` is that of the weight in floats."""
    yield f"{name}_scale", parts["scales"]
    if packing.format == "mxfp4":
        yield f"{name}_packed", parts["codes"]
        return
    codes, is_4_bits = parts["codes"], packing.bits == 4
    # Theirs have the even column in the low half of a byte, and ours in the high half.
    yield f"{name}_packed", _words(codes << 4 | codes >> 4 if is_4_bits else codes)
    yield f"{name}_shape", torch.tensor(packing.shape)
    if not packing.symmetric:  # these are packed along the rows
        zeros = nn.functional.pad(parts["zeros"].T, (0, len(codes) % 2))
        yield (
            f"{name}_zero_point",
            _words(zeros[:, ::2] | zeros[:, 1::2] << 4 if is_4_bits else zeros).T,
        )


def _words(data: Tensor) -> Tensor:
    """Each row's bytes as 32-bit words, the last one padded with zeros."""
    padded = nn.functional.pad(data, (0, -data.shape[1] % 4))
    return padded.flatten().view(torch.int32).view(len(data), -1)

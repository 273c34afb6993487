"""GPTQ and AWQ. Both store [inputs, outputs] in 32-bit words, and w = scale * (code - zero)."""

import dataclasses
import math

import torch

from dsquant.formats.packing import WEIGHT_DTYPES, Parts
from dsquant.hf.foreign.source import (
    ForeignWeight,
    Source,
    Weights,
    integer_parts,
    sorted_by_group,
    unpacked,
)

_WORDS = (torch.int32,)
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # where each of eight columns lies in its word
_ONE_EACH = {4: 0x11111111, 8: 0x01010101}


def weights(source: Source) -> Weights:
    settings = source.settings
    layout = settings.get("checkpoint_format") or settings.get("format") or "gptq"
    layout = "marlin" if settings.get("is_marlin_format") else str(layout).lower()
    source.require("checkpoint_format", layout, "gptq", "gptq_v2")
    source.require("bits", settings.get("bits"), 4, 8)
    source.require("rotation", settings.get("rotation"), None)  # which the inputs would need too
    for layer in source.prefixes(".qweight"):
        yield f"{layer}.weight", _gptq_weight(source, layer, is_v1=layout == "gptq")


def _overridden(source: Source) -> set[str]:
    """The settings that GPTQModel's `dynamic` changes for some layers."""
    rules = source.settings.get("dynamic")
    each = rules.values() if isinstance(rules, dict) else ()
    return {setting for rule in each if isinstance(rule, dict) for setting in rule}


def _group_size(source: Source, inputs: int) -> int:
    size = source.settings.get("group_size", 128)
    return inputs if size == -1 else source.size("group_size", size)


def _gptq_weight(source: Source, layer: str, is_v1: bool) -> ForeignWeight:
    settings = source.settings
    words = source.claim(f"{layer}.qweight", _WORDS, None, None)
    bits, outputs = settings["bits"], words.shape[1]
    scales = source.claim(f"{layer}.scales", WEIGHT_DTYPES, None, outputs)
    groups, varying = scales.shape[0], _overridden(source)
    words_across = None if "bits" in varying else outputs * bits // 32
    zeros = source.claim(f"{layer}.qzeros", _WORDS, groups, words_across)
    source.require(f"bits in {layer}", bits := zeros.shape[1] * 32 // outputs, 4, 8)
    inputs = words.shape[0] * 32 // bits
    size = _group_size(source, inputs)
    if math.ceil(inputs / size) != groups:
        if "group_size" not in varying or inputs % groups:
            source.damaged(f"{layer}.scales has {groups} groups for {inputs} inputs in {size}s")
        size = inputs // groups
    symmetric, act_order = (
        bool(settings.get("sym")) and "sym" not in varying,
        settings.get("desc_act"),
    )
    claim = source.claim if act_order and groups > 1 else source.claim_if_there
    g_idx = claim(f"{layer}.g_idx", (torch.int32, torch.int64), inputs)
    grid = {"group_size": size, "symmetric": symmetric}
    packing = source.packing(layer, f"int{bits}_zp", (outputs, inputs), scales.dtype, **grid)
    if act_order and groups > 1:
        packing = dataclasses.replace(packing, order_rows=0)

    def repack() -> Parts:
        codes, order = unpacked(words.read().T, bits), {}
        if g_idx:
            codes, order["order"] = sorted_by_group(
                source, f"{layer}.g_idx", codes, g_idx.read(), size
            )
            if packing.order_rows is None and order.pop("order").any():
                source.damaged(f"{layer}.g_idx is out of order, and desc_act is not set")
        # Version 1 stores each zero point less one. Adding to whole words undoes the borrows too.
        points = unpacked(zeros.read() + is_v1 * _ONE_EACH[bits], bits).T
        if symmetric and (points != packing.zero_code).any():
            source.damaged(
                f"{layer}.qzeros is not {packing.zero_code} throughout, though sym is set. "
                "checkpoint_format may name the wrong version"
            )
        given = None if symmetric else points
        return integer_parts(packing, codes, scales.read().T, given, (1, size)) | order

    return ForeignWeight(packing, repack)


def awq_weights(source: Source) -> Weights:
    settings = source.settings
    layout = settings.get("version") or settings.get("format") or "gemm"
    source.require("version", str(layout).lower(), "gemm")
    source.require("bits", settings.get("bits", 4), 4)
    source.require("rotation", settings.get("rotation"), None)
    source.require("zero_point", settings.get("zero_point", True), True)
    for layer in source.prefixes(".qweight"):
        yield f"{layer}.weight", _awq_weight(source, layer)


def _awq_weight(source: Source, layer: str) -> ForeignWeight:
    words = source.claim(f"{layer}.qweight", _WORDS, None, None)
    inputs, outputs = words.shape[0], words.shape[1] * 8
    size = _group_size(source, inputs)
    scales = source.claim(f"{layer}.scales", WEIGHT_DTYPES, math.ceil(inputs / size), outputs)
    zeros = source.claim(f"{layer}.qzeros", _WORDS, scales.shape[0], outputs // 8)
    packing = source.packing(layer, "int4_zp", (outputs, inputs), scales.dtype, group_size=size)

    def repack() -> Parts:
        codes, points = (
            unpacked(each.read(), 4).unflatten(1, (-1, 8))[..., _AWQ_PLACES].flatten(1).T
            for each in (words, zeros)
        )
        return integer_parts(packing, codes, scales.read().T, points, (1, size))

    return ForeignWeight(packing, repack)

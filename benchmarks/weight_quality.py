"""A model's loss, and its weights' bytes, in every weight format.

Every linear layer of the blocks is quantized. The loss is on the start of Python's language
reference, and calibration runs on other parts of it. Rows compute in float32 unless they say bf16.
"""

import argparse
import re
import time
from functools import partial
from typing import Any

import torch
from deepspeed.inference.quantization.utils import DeQuantizer, Quantizer

import dsquant
from dsquant.cli.data import python_documentation
from dsquant.hf import models
from dsquant.hf.models import spread
from dsquant.observers import MSEObserver
from dsquant.weights.selection import select_weights

LENGTH = 512
DEEPSPEED = "DeepSpeed's int4"


def by_deepspeed(name: str) -> torch.nn.Module:
    """Decoded at once, with the bytes that DeepSpeed would have kept noted on each weight."""
    model = dsquant.load_model(name, None, dtype=torch.float32)
    for slot in select_weights(model).values():
        layer = slot.module
        config = {
            "num_bits": 4,
            "group_size": 64,
            "group_dim": slot.input_dim,
            "symmetric": False,
        }
        parts = Quantizer(config).quantize(layer.weight)
        layer.weight.copy_(DeQuantizer(config, torch.float32).dequantize(*parts))
        layer.weight.packed_bytes = sum(part.nbytes for part in parts)
    return model


def contenders(name: str, calibration: list[torch.Tensor]) -> dict[str, Any]:
    def ours(format: str | None, dtype: torch.dtype = torch.float32, **settings: Any) -> Any:
        return partial(dsquant.load_model, name, format, dtype=dtype, **settings)

    def calibrated_whole() -> torch.nn.Module:
        return dsquant.quantize_weights(ours(None)(), calibration=calibration)

    rows = {
        "float32": ours(None),
        DEEPSPEED: partial(by_deepspeed, name),
        "int4": ours("int4"),
        "int4, MSE observer": ours("int4", observer=MSEObserver),
        "int4, calibrated in quantize_weights": calibrated_whole,
        "int4, calibrated in load_model": ours("int4", calibration=calibration),
        "int8": ours("int8"),
    }
    for format in ("mxfp4", "nvfp4"):
        rows[format] = ours(format)
        rows[f"{format}, calibrated"] = ours(format, calibration=calibration)
        rows[f"{format}, activations too"] = ours(format, activations=True)
    plain_nvfp4, rotated_mxfp4 = {"transform_init": "identity"}, {"forward_dtype": "mxfp4"}
    rows["FP-Quant nvfp4, calibrated"] = ours(
        None, quantization_config=plain_nvfp4, calibration=calibration
    )
    rows["FP-Quant mxfp4"] = ours(None, quantization_config=rotated_mxfp4)
    return rows | {"bf16": ours(None, torch.bfloat16), "int4, bf16": ours("int4", torch.bfloat16)}


def stored_bytes(weight: torch.Tensor) -> int:
    if isinstance(weight, dsquant.QuantizedWeight):
        return weight.packing.nbytes
    return getattr(weight, "packed_bytes", weight.nbytes)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--tokens", type=int, default=4096, help="for the loss")
    parser.add_argument("--calibration-tokens", type=int, default=2048)
    parser.add_argument("--rows", default="", help="a regular expression; the first two always run")
    arguments = parser.parse_args()
    tokens = models.token_stream(models.load_tokenizer(arguments.model), python_documentation())
    held_out = tokens[: arguments.tokens].long().split(LENGTH)
    calibration = spread(tokens[arguments.tokens :], arguments.calibration_tokens, LENGTH)

    print(
        "| Weights | Loss | Increase | Of DeepSpeed's | Layers, MB | Bits a weight | CPU seconds |"
    )
    print("|---|---:|---:|---:|---:|---:|---:|")
    losses: dict[str, float] = {}
    for row, make in contenders(arguments.model, calibration).items():
        if len(losses) > 1 and not re.search(arguments.rows, row):
            continue
        began = time.process_time()
        model = make()
        seconds = time.process_time() - began
        sums = (models.next_token_loss(model, text[None]).item() * len(text) for text in held_out)
        losses[row] = sum(sums) / sum(map(len, held_out))
        increase = losses[row] - losses["float32"]
        share = increase / (losses[DEEPSPEED] - losses["float32"]) if increase else 0
        weights = [slot.parameter for slot in select_weights(model).values()]
        size, count = sum(map(stored_bytes, weights)), sum(map(torch.numel, weights))
        print(
            f"| {row} | {losses[row]:.3f} | {increase:+.3f} | {share:.0%} | {size / 1e6:.1f} | "
            f"{8 * size / count:.2f} | {seconds:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()

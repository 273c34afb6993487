"""Count the Triton step's machine instructions for an H100, without one.

Run it as `python -m benchmarks.step_instructions`.
"""

import torch

from dsquant.kernels import rules
from tests.kernels.step_code import StepCode

VARIANTS = [
    ("AdamW 8-bit, bf16", rules.ADAMW, 8, torch.bfloat16, 16),
    ("AdamW 4-bit, bf16", rules.ADAMW, 4, torch.bfloat16, 16),
    ("AdamW 8-bit, float32", rules.ADAMW, 8, torch.float32, 16),
    ("AdamW 4-bit, float32", rules.ADAMW, 4, torch.float32, 16),
    ("AdamW 8-bit, bf16, 24-bit masters", rules.ADAMW, 8, torch.bfloat16, 24),
    ("AdEMAMix 8-bit, bf16", rules.ADEMAMIX, 8, torch.bfloat16, 16),
    ("Lion 8-bit, bf16", rules.LION, 8, torch.bfloat16, 16),
]


def main() -> None:
    print("Instructions an element. Rows of 16 and whole blocks take the same path.\n")
    print("| Step | Aligned | Gradient off alignment | Nothing aligned | Registers | Spilled |")
    print("|---|---:|---:|---:|---:|---:|")
    for name, *variant in VARIANTS:
        step = StepCode(*variant)
        paths = step.aligned, step.unaligned_gradient, step.unaligned
        counts = " | ".join(f"{step.per_element(path):.1f}" for path in paths)
        print(f"| {name} | {counts} | {step.code.registers} | {step.code.spilled} |", flush=True)


if __name__ == "__main__":
    main()

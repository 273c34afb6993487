"""What the weight kernels cost on an H100, counted in their machine code. It needs no GPU.

    python -m benchmarks.weight_instructions [WORD ...]

Prints the cases whose names hold any WORD. Instructions are those that threads execute for each
element of a 4096 x 4096 bfloat16 weight. The times are floors, in picoseconds an element: what
issuing the instructions takes at 30e12 a second, and moving the bytes at 3 TB a second.
"""

import sys

from tests.kernels import weight_costs

INSTRUCTIONS_A_PS, BYTES_A_PS = 30, 3


def main(words: list[str]) -> None:
    print("| Kernel | Instructions | Registers | Spilled bytes | Time to issue | Time for memory |")
    print("|---|---:|---:|---:|---:|---:|")
    for name, case in weight_costs.cases().items():
        if not words or any(word in name for word in words):
            cost = weight_costs.measure(case)
            print(
                f"| {name} | {cost.instructions:.1f} | {cost.registers} | {cost.spilled} "
                f"| {cost.instructions / INSTRUCTIONS_A_PS:.2f} | {case.bytes / BYTES_A_PS:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main(sys.argv[1:])

"""How far AMSGrad's rounded maximum drifts from float32's, on synthetic gradients.

Run it as `python -m benchmarks.amsgrad_drift`.
"""

from typing import Any

import torch

import dsquant
from dsquant.kernels import rules

STEPS = 20_000
STREAMS = ["alike in size", "spread over three decades", "fading", "beside one that grows"]


class WithRoundedAverage(dsquant.AdamW):
    """The design that was not taken: the second moment in 8 bits too."""

    rule = rules.Rule("adamw_amsgrad", (*rules.ADAMW.moments, rules.ADAMW_AMSGRAD.moments[2]))

    @classmethod
    def moments_of(cls, group: Any) -> Any:
        return cls.rule.moments

    def _update_rule(self, settings: Any, step: int) -> Any:
        return self.rule, super()._update_rule(settings, step)[1]


def main() -> None:
    torch.manual_seed(0)
    sizes = (torch.randn(4, 4, 256) * torch.tensor([0.3, 1.5, 0.7, 0.7])[:, None, None]).exp()
    param = torch.nn.Parameter(torch.zeros(sizes.shape))
    classes = (dsquant.AdamW, 32), (dsquant.AdamW, 8), (WithRoundedAverage, 8)
    optimizers = [cls([param], amsgrad=True, bits=bits) for cls, bits in classes]
    for step in range(1, STEPS + 1):
        param.grad = torch.randn(sizes.shape) * sizes
        param.grad[2] /= 1 + step / 500
        param.grad[3, :, 0] *= 1 + step / 20
        for optimizer in optimizers:
            optimizer.step()
        if step in (STEPS // 10, STEPS):
            exact, *rounded = (each.state[param]["max_exp_avg_sq"] for each in optimizers)
            excess = [(found / exact).sqrt().flatten(1).mean(1) - 1 for found in rounded]
            for name, ours, other in zip(STREAMS, *excess, strict=True):
                print(f"| {step} | {name} | {ours:.1%} | {other:.1%} |")


if __name__ == "__main__":
    main()

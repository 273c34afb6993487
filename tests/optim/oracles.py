"""AdEMAMix and Lion as their papers state them, in float64."""

import math

import torch


class PaperAdEMAMix(torch.optim.Optimizer):
    def __init__(self, params, **settings):
        defaults = dict(lr=1e-3, betas=(0.9, 0.999, 0.9999), alpha=5.0, eps=1e-8, weight_decay=0.01)
        super().__init__(params, {**defaults, "t_alpha": None, "t_beta3": None, **settings})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in group["params"]:
                state, grad = self.state[param], param.grad.double()
                t = state["step"] = state.get("step", 0) + 1
                alpha, (beta1, beta2, beta3) = group["alpha"], group["betas"]
                if group["t_alpha"]:
                    alpha *= min(t / group["t_alpha"], 1)
                if group["t_beta3"]:
                    s, log1, log3 = t / group["t_beta3"], math.log(beta1), math.log(beta3)
                    beta3 = min(beta3, math.exp(log1 * log3 / ((1 - s) * log3 + s * log1)))
                m1 = state["exp_avg"] = beta1 * state.get("exp_avg", 0) + (1 - beta1) * grad
                m2 = state["exp_avg_slow"] = (
                    beta3 * state.get("exp_avg_slow", 0) + (1 - beta3) * grad
                )
                v = state["exp_avg_sq"] = beta2 * state.get("exp_avg_sq", 0) + (1 - beta2) * grad**2
                u = (m1 / (1 - beta1**t) + alpha * m2) / (
                    (v / (1 - beta2**t)).sqrt() + group["eps"]
                )
                param.copy_(param - group["lr"] * (u + group["weight_decay"] * param.double()))


class PaperLion(torch.optim.Optimizer):
    def __init__(self, params, lr, betas=(0.9, 0.99), weight_decay=0.0):
        super().__init__(params, dict(lr=lr, betas=betas, weight_decay=weight_decay))

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            beta1, beta2 = group["betas"]
            for param in group["params"]:
                grad, mean = param.grad.double(), self.state[param].get("exp_avg", 0)
                update = (beta1 * mean + (1 - beta1) * grad).sign()
                self.state[param]["exp_avg"] = beta2 * mean + (1 - beta2) * grad
                param.copy_(param - group["lr"] * (update + group["weight_decay"] * param.double()))

"""What each update rule keeps, and the run-time numbers that its kernel takes.

A rule's arithmetic is the function or struct of the same name in each backend.
"""

from dataclasses import dataclass
from typing import NamedTuple

from dsquant.formats.state import Codec


class Moment(NamedTuple):
    name: str
    signed: bool
    fewest_bits: int = 4

    def codec(self, bits: int) -> Codec:
        return Codec(max(bits, self.fewest_bits), self.signed)


def mean_bits(moments: tuple[Moment, ...], bits: int) -> int:
    """Rounded up. Some moments keep more than the `bits` that were asked for."""
    return -(-sum(moment.codec(bits).bits for moment in moments) // len(moments))


@dataclass(frozen=True)
class Rule:
    name: str
    moments: tuple[Moment, ...]


class Scalars(NamedTuple):
    """One step's coefficients, worked out in double precision and passed as float32."""

    grad_sign: float  # multiplies the gradient: -1 to maximize, times an engine's own scale
    l2: float = 0.0  # weight decay that joins the gradient
    decay: float = 1.0  # 1 - lr * decoupled weight decay
    eps: float = 0.0
    rate1: float = 0.0  # 1 - beta1
    step1: float = 0.0  # the first moment's share of the step; in Adam, lr / (1 - beta1**t)
    slack1: float = 0.0  # what rounding may add to the first moment, per unit of its yardstick
    beta2: float = 0.0
    rate2: float = 0.0  # 1 - beta2
    unbias2: float = 0.0  # 1 / sqrt(1 - beta2**t)
    slack2: float = 0.0  # the unsigned codec needs no limit
    rate3: float = 0.0  # 1 - beta3(t)
    step3: float = 0.0  # lr * alpha(t)
    slack3: float = 0.0
    own_size3: float = 0.0  # the slow average's weight in the yardstick of its own slack
    momentum: float = 0.0
    grad_step: float = 0.0  # the gradient's own share of the step, with Nesterov momentum


_ADAM_MOMENTS = (Moment("exp_avg", signed=True), Moment("exp_avg_sq", signed=False))

ADAMW = Rule("adamw", _ADAM_MOMENTS)
ADAM = Rule("adam", _ADAM_MOMENTS)
# A maximum keeps every upward error of what it watches, so that average is not rounded at all.
_AMSGRAD_MOMENTS = (
    _ADAM_MOMENTS[0],
    Moment("exp_avg_sq", signed=False, fewest_bits=32),
    Moment("max_exp_avg_sq", signed=False, fewest_bits=8),
)
ADAMW_AMSGRAD = Rule("adamw_amsgrad", _AMSGRAD_MOMENTS)
ADAM_AMSGRAD = Rule("adam_amsgrad", _AMSGRAD_MOMENTS)
# At 4 bits the slow average's rounding noise piles up over its 10,000-step memory.
ADEMAMIX = Rule("ademamix", (*_ADAM_MOMENTS, Moment("exp_avg_slow", signed=True, fewest_bits=8)))
LION = Rule("lion", (Moment("exp_avg", signed=True),))
SGD = Rule("sgd", (Moment("momentum_buffer", signed=True),))

"""What each update rule keeps, and the run-time numbers that its kernel takes.

A rule's arithmetic has its name in each backend. reference/rules.py gives the formulas.
"""

from dataclasses import dataclass
from typing import NamedTuple

from dsquant import moved
from dsquant.formats.state import Codec


class Moment(NamedTuple):
    name: str  # its key in `optimizer.state[param]`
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
    can_settle: bool = False  # its step is the first moment over that moment's error scale


@moved.keep_old_fields
class Scalars(NamedTuple):
    """One step's coefficients, worked out in double precision and passed as float32.

    Rounding adds at most `tolerance * error_scale` to the magnitude of a signed moment. A rule
    gives the error scale of each element, and its first, second and third moment have a tolerance.
    """

    grad_sign: float  # multiplies the gradient: -1 to maximize, times an engine's own scale
    l2: float = 0.0  # weight decay that is added to the gradient
    decay: float = 1.0  # 1 - lr * decoupled weight decay
    eps: float = 0.0
    one_minus_beta1: float = 0.0  # in SGD, 1 - dampening
    step_size: float = 0.0  # lr, with Adam's bias correction: lr / (1 - beta1**t)
    first_tolerance: float = 0.0
    beta2: float = 0.0
    one_minus_beta2: float = 0.0
    inverse_root_bias: float = 0.0  # 1 / sqrt(1 - beta2**t)
    second_tolerance: float = 0.0
    one_minus_beta3: float = 0.0
    slow_step_size: float = 0.0  # lr * alpha(t)
    third_tolerance: float = 0.0
    slow_error_weight: float = 0.0  # the slow average's share in its own error scale
    momentum: float = 0.0
    nesterov_step_size: float = 0.0  # multiplies the gradient itself
    settling_step_size: float = 0.0  # lr * beta1 / (1 - beta1): a first moment's later steps
    settling_limit: float = 0.0  # the most that settling adds to a step


_ADAM_MOMENTS = (Moment("exp_avg", signed=True), Moment("exp_avg_sq", signed=False))

ADAMW = Rule("adamw", _ADAM_MOMENTS, can_settle=True)
ADAM = Rule("adam", _ADAM_MOMENTS, can_settle=True)
# A running maximum would collect every upward rounding error, so the second moment stays float32.
_AMSGRAD_MOMENTS = (
    _ADAM_MOMENTS[0],
    Moment("exp_avg_sq", signed=False, fewest_bits=32),
    Moment("max_exp_avg_sq", signed=False, fewest_bits=8),
)
ADAMW_AMSGRAD = Rule("adamw_amsgrad", _AMSGRAD_MOMENTS, can_settle=True)
ADAM_AMSGRAD = Rule("adam_amsgrad", _AMSGRAD_MOMENTS, can_settle=True)
# At 4 bits the slow average's rounding noise piles up over its 10,000-step memory.
_SLOW_AVERAGE = Moment("exp_avg_slow", signed=True, fewest_bits=8)
ADEMAMIX = Rule("ademamix", (*_ADAM_MOMENTS, _SLOW_AVERAGE), can_settle=True)
# At 4 bits Lion's moment is more noise than signal.
LION = Rule("lion", (Moment("exp_avg", signed=True, fewest_bits=8),))
# Nothing tells SGD an element's own scale, so at 4 bits a large one would kick its neighbours.
SGD = Rule("sgd", (Moment("momentum_buffer", signed=True, fewest_bits=8),))
# Muon's two passes, before and after it orthogonalizes. The first writes to a buffer, not a weight.
MUON = Rule("muon", (Moment("momentum_buffer", signed=True),))
DESCENT = Rule("descent", ())

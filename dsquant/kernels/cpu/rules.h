// The update rules, on one vector of elements. kernels/reference/rules.py has the formulas.
//
// `advance` updates the moments and `apply` the weight, in separate loops. The cut is after the
// square root, which keeps each chain of dependent instructions short enough for out-of-order
// execution. `carry` passes a value from `advance` to `apply`; a NaN there must reach the weight.
// Without `Careful`, a rule may assume that its unsigned moment is finite and above the floor.
#pragma once
#include "simd.h"

struct Elements {
  Floats weight, grad, moments[3], carry, error_scales[3];
};

INLINE Floats magnitude(Floats values) { return to_float(magnitude_bits(values)); }

// `stored` is the first moment's magnitude after its rounding.
INLINE void settle(const Scalars& s, Elements& e, Floats stored) {
  const Floats lost = (magnitude(e.moments[0]) - stored) * s.settling_step_size / e.error_scales[0];
  const Floats paid = lesser(lost, Floats{} + s.settling_limit);
  e.weight -= to_float(to_bits(paid) ^ (to_bits(e.moments[0]) & ~kMagnitude));
}

struct adamw {
  template <bool Careful>
  static INLINE void advance(const Scalars& s, Elements& e) {
    e.moments[0] += (e.grad - e.moments[0]) * s.one_minus_beta1;
    const Floats square = e.moments[1] * s.beta2 + e.grad * e.grad * s.one_minus_beta2;
    const Ints floor = lesser(magnitude_bits(e.grad), all_lanes(to_bits(kSmallestUnsigned)));
    e.moments[1] = Careful ? to_float(greater(to_bits(square), floor)) : square;
    e.carry = square_root(e.moments[1]);
  }

  static INLINE void apply(const Scalars& s, Elements& e) {
    const Floats denominator = e.error_scales[0] = e.carry * s.inverse_root_bias + s.eps;
    e.weight = e.weight * s.decay - e.moments[0] * s.step_size / denominator;
  }
};

struct adam : adamw {
  template <bool Careful>
  static INLINE void advance(const Scalars& s, Elements& e) {
    e.grad += e.weight * s.l2;
    adamw::advance<Careful>(s, e);
  }
};

struct adamw_amsgrad : adamw {
  template <bool Careful>
  static INLINE void advance(const Scalars& s, Elements& e) {
    // The fast path checks only the maximum's range, so the average always gets its floor here.
    // Comparing as unsigned integers lets a NaN of either sign through to that check.
    adamw::advance<false>(s, e);
    const Ints floor = lesser(magnitude_bits(e.grad), all_lanes(to_bits(kSmallestUnsigned)));
    e.moments[1] = (Floats)greater((Words)e.moments[1], (Words)floor);
    e.moments[2] = (Floats)greater((Words)e.moments[1], (Words)e.moments[2]);
    e.carry = square_root(e.moments[2]);
  }
};

struct adam_amsgrad : adamw {
  template <bool Careful>
  static INLINE void advance(const Scalars& s, Elements& e) {
    e.grad += e.weight * s.l2;
    adamw_amsgrad::advance<Careful>(s, e);
  }
};

struct ademamix {
  template <bool Careful>
  static INLINE void advance(const Scalars& s, Elements& e) {
    adamw::advance<Careful>(s, e);
    e.moments[2] += (e.grad - e.moments[2]) * s.one_minus_beta3;
  }

  static INLINE void apply(const Scalars& s, Elements& e) {
    adamw::apply(s, e);
    const Floats denominator = e.error_scales[0];
    e.weight -= e.moments[2] * s.slow_step_size / denominator;
    e.error_scales[2] = denominator + magnitude(e.moments[2]) * s.slow_error_weight;
  }
};

struct lion {
  template <bool Careful>
  static INLINE void advance(const Scalars& s, Elements& e) {
    const Floats change = e.grad - e.moments[0];
    const Floats blend = e.moments[0] + change * s.one_minus_beta1;
    e.carry = to_float((to_bits(s.step_size) | (to_bits(blend) & ~kMagnitude)) & (blend != 0));
    e.moments[0] += change * s.one_minus_beta2;
  }

  static INLINE void apply(const Scalars& s, Elements& e) {
    e.weight = e.weight * s.decay - e.carry;
    e.error_scales[0] = magnitude(e.grad) + magnitude(e.moments[0]);
  }
};

struct sgd {
  template <bool Careful>
  static INLINE void advance(const Scalars& s, Elements& e) {
    e.grad += e.weight * s.l2;
    e.moments[0] = e.moments[0] * s.momentum + e.grad * s.one_minus_beta1;
    e.carry = e.moments[0] * s.step_size + e.grad * s.nesterov_step_size;
  }

  static INLINE void apply(const Scalars&, Elements& e) {
    e.weight -= e.carry;
    e.error_scales[0] = Floats{} + 1.0f;
  }
};

struct muon {
  template <bool Careful>
  static INLINE void advance(const Scalars& s, Elements& e) {
    e.moments[0] += (e.grad - e.moments[0]) * s.one_minus_beta1;
    e.carry = e.moments[0] + (e.grad - e.moments[0]) * s.nesterov_step_size;
  }

  static INLINE void apply(const Scalars&, Elements& e) {
    e.weight = e.carry;
    e.error_scales[0] = Floats{} + 1.0f;
  }
};

struct descent {
  template <bool Careful>
  static INLINE void advance(const Scalars& s, Elements& e) {
    e.carry = e.grad * s.step_size;
  }

  static INLINE void apply(const Scalars& s, Elements& e) {
    e.weight = e.weight * s.decay - e.carry;
  }
};

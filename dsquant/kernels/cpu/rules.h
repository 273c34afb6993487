// The update rules, a vector of elements at a time. They mirror kernels/reference/rules.py.
//
// `advance` updates the moments, and `apply` the weight. They run in different loops, cut after the
// square root, so that neither's chain of dependent instructions outgrows the processor's window.
// `carry` goes from one to the other, and a NaN there must reach the weight. Without `Careful`,
// a rule may assume that its unsigned moment comes out finite and above the smallest.
#pragma once
#include "simd.h"

struct Elements {
  Floats weight, grad, moments[3], carry, yardsticks[3];
};

INLINE Floats magnitude(Floats values) { return to_float(magnitude_bits(values)); }

struct adamw {
  template <bool Careful>
  static INLINE void advance(const Scalars& s, Elements& e) {
    e.moments[0] += (e.grad - e.moments[0]) * s.rate1;
    const Floats square = e.moments[1] * s.beta2 + e.grad * e.grad * s.rate2;
    const Ints floor = lesser(magnitude_bits(e.grad), all_lanes(to_bits(kSmallestUnsigned)));
    e.moments[1] = Careful ? to_float(greater(to_bits(square), floor)) : square;
    e.carry = square_root(e.moments[1]);
  }

  static INLINE void apply(const Scalars& s, Elements& e) {
    const Floats denominator = e.yardsticks[0] = e.carry * s.unbias2 + s.eps;
    e.weight = e.weight * s.decay - e.moments[0] * s.step1 / denominator;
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
    // The maximum's range cannot tell of a tiny average, so that always gets its floor. Compared as
    // unsigned, a NaN of either sign does reach the range.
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
    e.moments[2] += (e.grad - e.moments[2]) * s.rate3;
  }

  static INLINE void apply(const Scalars& s, Elements& e) {
    adamw::apply(s, e);
    const Floats denominator = e.yardsticks[0];
    e.weight -= e.moments[2] * s.step3 / denominator;
    e.yardsticks[2] = denominator + magnitude(e.moments[2]) * s.own_size3;
  }
};

struct lion {
  template <bool Careful>
  static INLINE void advance(const Scalars& s, Elements& e) {
    const Floats change = e.grad - e.moments[0], blend = e.moments[0] + change * s.rate1;
    e.carry = to_float((to_bits(s.step1) | (to_bits(blend) & ~kMagnitude)) & (blend != 0));
    e.moments[0] += change * s.rate2;
  }

  static INLINE void apply(const Scalars& s, Elements& e) {
    e.weight = e.weight * s.decay - e.carry;
    e.yardsticks[0] = magnitude(e.grad) + magnitude(e.moments[0]);
  }
};

struct sgd {
  template <bool Careful>
  static INLINE void advance(const Scalars& s, Elements& e) {
    e.grad += e.weight * s.l2;
    e.moments[0] = e.moments[0] * s.momentum + e.grad * s.rate1;
    e.carry = e.moments[0] * s.step1 + e.grad * s.grad_step;
  }

  static INLINE void apply(const Scalars&, Elements& e) {
    e.weight -= e.carry;
    e.yardsticks[0] = Floats{} + 1.0f;
  }
};

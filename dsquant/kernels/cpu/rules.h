// The update rules, a vector of elements at a time. They mirror kernels/reference/.
#pragma once
#include "simd.h"

struct Elements {
  Floats weight, grad, moments[3], denominator, yardsticks[3];
};

INLINE void adamw(const Scalars& s, Elements& e) {
  e.moments[0] += (e.grad - e.moments[0]) * s.rate1;
  const Floats square = e.moments[1] * s.beta2 + e.grad * e.grad * s.rate2;
  const Ints floor = lesser(magnitude_bits(e.grad), all_lanes(to_bits(kSmallestUnsigned)));
  e.moments[1] = to_float(greater(to_bits(square), floor));
  e.denominator = square_root(e.moments[1]) * s.unbias2 + s.eps;
  e.weight = e.weight * s.decay - e.moments[0] * s.step1 / e.denominator;
  e.yardsticks[0] = e.denominator;
}

INLINE void adam(const Scalars& s, Elements& e) {
  e.grad += e.weight * s.l2;
  adamw(s, e);
}

INLINE void ademamix(const Scalars& s, Elements& e) {
  adamw(s, e);
  e.moments[2] += (e.grad - e.moments[2]) * s.rate3;
  e.weight -= e.moments[2] * s.step3 / e.denominator;
  e.yardsticks[2] = e.denominator + to_float(magnitude_bits(e.moments[2])) * s.own_size3;
}

INLINE void lion(const Scalars& s, Elements& e) {
  const Floats change = e.grad - e.moments[0], blend = e.moments[0] + change * s.rate1;
  const Ints step = (to_bits(s.step1) | (to_bits(blend) & ~kMagnitude)) & (blend != 0);
  e.weight = e.weight * s.decay - to_float(step);
  e.moments[0] += change * s.rate2;
  e.yardsticks[0] = to_float(magnitude_bits(e.grad)) + to_float(magnitude_bits(e.moments[0]));
}

INLINE void sgd(const Scalars& s, Elements& e) {
  e.grad += e.weight * s.l2;
  e.moments[0] = e.moments[0] * s.momentum + e.grad * s.rate1;
  e.weight -= e.moments[0] * s.step1 + e.grad * s.grad_step;
  e.yardsticks[0] = Floats{} + 1.0f;
}

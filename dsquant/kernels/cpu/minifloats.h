// Small floats, and moving runs of wider ones to and from float32.
#pragma once
#include "weights.h"

INLINE Floats all_lanes(float value) { return to_float(all_lanes(to_bits(value))); }

template <int Bits, int MantissaBits, int MinExponent, int Largest>
struct Minifloat {
  static constexpr int kBits = Bits;
  static constexpr float kLargest = Largest;

  // The nearest code, saturating. A tie goes to the even code if `even` is 1, else toward zero.
  static INLINE Ints encode(Floats values, int even) {
    const Ints zero{}, magnitude = lesser(magnitude_bits(values), all_lanes(to_bits(kLargest)));
    const Ints octave = (magnitude >> 23) - (127 + MinExponent);
    const Ints dropped = lesser(23 - MantissaBits - lesser(octave, zero), all_lanes(25));
    const Ints significand = (magnitude & 0x7FFFFF) | 0x800000;
    const Ints half = (all_lanes(1) << (dropped - 1)) - 1 + (significand >> dropped & even);
    const Ints code = ((significand + half) >> dropped) + (greater(octave, zero) << MantissaBits);
    return code | (to_bits(values) >> 31 & 1 << (Bits - 1));
  }

  static INLINE Floats decode(Ints codes) {
#if LANES >= 8 && !defined(__clang__)
    if constexpr (Bits == 4) {  // one vector holds every magnitude
      const Floats magnitudes = __builtin_shuffle(Floats{0, 0.5f, 1, 1.5f, 2, 3, 4, 6}, codes & 7);
      return (Floats)((Words)magnitudes | (Words)(codes & 8) << 28);
    }
#endif
    const Ints magnitude = codes & ((1 << (Bits - 1)) - 1);
    const Floats normal = to_float((magnitude << (23 - MantissaBits)) + ((126 + MinExponent) << 23));
    // A subnormal code has no leading one, and the exponent of the next octave.
    Ints bits = to_bits(lesser(normal, normal + normal - to_float((127 + MinExponent) << 23)));
    if constexpr (Bits == 8) bits |= (magnitude == 0x7F) & kNan;
    return (Floats)((Words)bits | (Words)(codes ^ magnitude) << (32 - Bits));
  }
};

using E2M1 = Minifloat<4, 1, 0, 6>;
using E4M3 = Minifloat<8, 3, -6, 448>;
using E5M10 = Minifloat<16, 10, -14, 65536>;  // float16, whose next value is infinity

enum Dtype { kFloat32, kBfloat16, kFloat16 };

INLINE void read_floats(Dtype dtype, const void* source, int64_t first, int count, float* values) {
  const uint16_t* halves = static_cast<const uint16_t*>(source) + first;
  if (dtype == kFloat32) std::memcpy(values, static_cast<const float*>(source) + first, count * 4);
  else if (dtype == kBfloat16)
    for (int i = 0; i < count; i += kLanes) store(values + i, bfloat16::read(halves + i));
  else
    for (int i = 0; i < count; i += kLanes) store(values + i, float16::read(halves + i));
}

// Rounds to nearest, as PyTorch does.
INLINE void write_floats(Dtype dtype, void* target, int64_t first, Floats values) {
  uint16_t* halves = static_cast<uint16_t*>(target) + first;
  if (dtype == kFloat32) store(static_cast<float*>(target) + first, values);
  else if (dtype == kBfloat16) bfloat16::write(halves, values, (0x7FFF + ((Words)values >> 16 & 1)) << 16);
  else store_halves(halves, E5M10::encode(values, 1) | ((magnitude_bits(values) > kInfinity) & 0x200));
}

// The second half onto the first, until one is left: the same order at every vector width.
template <int Count>
INLINE float sum_halves(const float* terms) {
  if constexpr (Count == 1) return terms[0];
  else {
    float folded[Count / 2];
    for (int i = 0; i < Count / 2; ++i) folded[i] = terms[i] + terms[i + Count / 2];
    return sum_halves<Count / 2>(folded);
  }
}

template <int Size>
void rotate_groups(float* values, int count, const float* matrix) {
  for (float* group = values; group < values + count; group += Size) {
    Floats totals[Size / kLanes];
    for (int v = 0; v < Size / kLanes; ++v) totals[v] = group[0] * load<Floats>(matrix + v * kLanes);
    for (int i = 1; i < Size; ++i)
      for (int v = 0; v < Size / kLanes; ++v)
        totals[v] += group[i] * load<Floats>(matrix + i * Size + v * kLanes);
    for (int v = 0; v < Size / kLanes; ++v) store(group + v * kLanes, totals[v]);
  }
}

INLINE void rotate(float* values, int count, const float* matrix, int size) {
  if (size == 16) rotate_groups<16>(values, count, matrix);
  if (size == 32) rotate_groups<32>(values, count, matrix);
  if (size == 64) rotate_groups<64>(values, count, matrix);
  if (size == 128) rotate_groups<128>(values, count, matrix);
}

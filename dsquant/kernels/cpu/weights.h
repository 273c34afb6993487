// Loading weights and gradients, and rounding weights: stochastically, or as a cast does.
#pragma once
#include "simd.h"

struct float32 {
  using Stored = float;
  static INLINE Floats read(const float* stored) { return load<Floats>(stored); }
  static INLINE void write(float* stored, Floats values, Words) { store(stored, values); }
};

struct bfloat16 {
  using Stored = uint16_t;

  static INLINE Floats read(const uint16_t* stored) {
    return (Floats)((Words)widen<uint16_t>(stored) << 16);
  }

  static INLINE void write(uint16_t* stored, Floats values, Words random) {
    // A NaN's payload could carry into the sign.
    const Ints magnitude = lesser(magnitude_bits(values), all_lanes(kNan)) + (Ints)(random >> 16);
    store_halves(stored, (Ints)((Words)(magnitude | (to_bits(values) & ~kMagnitude)) >> 16));
  }

  static INLINE void write_nearest(uint16_t* stored, Floats values) {
    const Words odd = (Words)values >> 16 & 1;  // ties go to even
    write(stored, values, (0x7FFF + odd) << 16);
  }
};

// Subnormals are handled one octave up, where they are spaced alike: 2^-14 is added and removed.
struct float16 {
  using Stored = uint16_t;
  static constexpr int32_t kRebias = (127 - 15) << 23, kFirstNormal = kRebias + (1 << 23);

  static INLINE Floats read(const uint16_t* stored) {
#if USE_AVX512
    return _mm512_cvtph_ps(load<__m256i>(stored));
#elif USE_AVX2 && __F16C__
    return _mm256_cvtph_ps(load<__m128i>(stored));
#elif USE_NEON
    return vcvt_f32_f16(load<float16x4_t>(stored));
#else
    const Ints half = widen<uint16_t>(stored), bits = (half & 0x7FFF) << 13;
    const Ints subnormal = bits < (1 << 23), special = bits >= (31 << 23);
    const Ints wide = bits + kRebias + (subnormal & (1 << 23)) + (special & kRebias);
    const Floats magnitude = to_float(wide) - to_float(subnormal & kFirstNormal);
    return (Floats)((Words)magnitude | (Words)(half & 0x8000) << 16);
#endif
  }

  static INLINE void write(uint16_t* stored, Floats values, Words random) {
    const Ints bits = magnitude_bits(values), subnormal = bits < kFirstNormal;
    const Floats lifted = to_float(bits) + to_float(subnormal & kFirstNormal);
    const Ints noisy = to_bits(lifted) - kRebias + (Ints)(random >> 19);
    const Ints half = lesser((noisy >> 13) - (subnormal & (1 << 10)), all_lanes(0x7C00));
    store_halves(stored, half | ((bits > kInfinity) & 0x200) | ((to_bits(values) >> 16) & 0x8000));
  }

  static INLINE void write_nearest(uint16_t* stored, Floats values) {
#if USE_AVX512
    store(stored, _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
#elif USE_AVX2 && __F16C__
    store(stored, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
#elif USE_NEON
    store(stored, vcvt_f16_f32(values));
#else
    // Floats just above 0.5 are spaced as float16's subnormals are, so the sum rounds those.
    const Ints bits = magnitude_bits(values);
    const Ints subnormal = to_bits(to_float(bits) + 0.5f) - to_bits(0.5f);
    const Ints normal = (bits - kRebias + 0xFFF + (bits >> 13 & 1)) >> 13;
    const Ints half = bits < kFirstNormal ? subnormal : lesser(normal, all_lanes(0x7C00));
    store_halves(stored, half | ((bits > kInfinity) & 0x200) | ((to_bits(values) >> 16) & 0x8000));
#endif
  }
};

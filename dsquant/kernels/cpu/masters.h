// A weight with its correction, if it has one. kernels/reference/masters.py has the arithmetic.
#pragma once
#include <type_traits>

#include "weights.h"

template <class Float, int MasterBits>
struct Master {
  using Stored = typename Float::Stored;
  static constexpr int kCorrectionBits = MasterBits - 16;
  static constexpr bool kIsHalf = std::is_same_v<Float, float16>;
  static constexpr int32_t kRebias = float16::kRebias;
  static constexpr int32_t kFirstNormal = 0x0400 << 16, kHalfInfinity = 0x7C00 << 16;

  static INLINE Floats read(const Stored* weights, const uint8_t* corrections, size_t i) {
    if constexpr (MasterBits == 16) {
      return Float::read(weights + i);
    } else {
      const Ints half = (Ints)((Words)widen<uint16_t>(weights + i) << 16);
      const Ints low = MasterBits == 24 ? widen<int8_t>(corrections + i) * 256
                                        : widen<int16_t>(corrections + 2 * i);
      Ints wide = greater((half & kMagnitude) + low, Ints{});
      if constexpr (kIsHalf) {
        const Ints normal = (wide >> 3) + kRebias + ((wide >= kHalfInfinity) & kRebias);
        const Floats subnormal = __builtin_convertvector(wide, Floats) * 0x1p-40f;
        wide = wide < kFirstNormal ? to_bits(subnormal) : normal;
      }
      return to_float(wide | (half & ~kMagnitude));
    }
  }

  static INLINE void write(Stored* weights, uint8_t* corrections, size_t i, Floats values,
                           Words random) {
    if constexpr (MasterBits == 16) {
      Float::write(weights + i, values, random);
    } else {
      Ints wide = lesser(magnitude_bits(values), all_lanes(kNan));
      if constexpr (kIsHalf) {
        const Ints normal = lesser(greater(wide - kRebias, Ints{}), all_lanes(kHalfInfinity >> 3))
                            << 3;
        const Floats small = to_float(lesser(wide, all_lanes(float16::kFirstNormal)));
        const Ints subnormal = __builtin_convertvector(small * 0x1p40f, Ints);
        wide = (normal < kFirstNormal ? subnormal : normal) | ((wide > kInfinity) & 0x0200 << 16);
      }
      if constexpr (MasterBits == 24) wide += (Ints)(random >> 24);
      store_halves(weights + i,
                   (Ints)((Words)((wide + 0x8000) | (to_bits(values) & ~kMagnitude)) >> 16));
      if constexpr (MasterBits == 24)
        store_low_bytes(corrections + i, wide >> 8);
      else
        store_halves(reinterpret_cast<uint16_t*>(corrections) + i, wide & 0xFFFF);
    }
  }
};

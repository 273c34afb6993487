// One block of one moment, to and from float32. kernels/reference/ explains the arithmetic.
//
// Decoding: read_scales, then decode. Encoding: let a Range observe every value, write_scales, then
// encode. A range that is not `Careful` saves instructions, and is valid only if `is_ordinary`.
#pragma once
#include "simd.h"

constexpr uint32_t kNearest = 1u << 31;

struct Plain {
  static constexpr int kBits = 32, kScales = 0;
  INLINE void read_scales(const float*) {}
  INLINE Floats decode(const uint8_t* codes, int i) const { return load<Floats>(codes + 4 * i); }
  template <bool Careful>
  struct Range {
    INLINE void observe(Floats) {}
    INLINE void reduce() {}
    INLINE bool is_ordinary() const { return true; }
  };
  template <bool Careful>
  INLINE void write_scales(const Range<Careful>&, float*, float) {}
  INLINE Ints encode(Floats values, const Floats&, Words) const { return to_bits(values); }
  static INLINE void write_run(uint8_t* codes, int i, const Ints* run) {
    std::memcpy(codes + 4 * i, run, kPack * sizeof *run);
  }
};

template <int Bits, int MantissaBits>
struct Signed {
  static constexpr int kBits = Bits, kScales = 1, kDropped = 23 - MantissaBits;
  static constexpr int32_t kTop = kOne + (((1 << (Bits - 1)) - 1) << kDropped);
  static constexpr auto write_run = store_codes<Bits, true>;

  float scale, inverse, scaled_tolerance;

  INLINE void read_scales(const float* scales) { scale = scales[0]; }

  INLINE Floats decode(const uint8_t* packed, int i) const {
    const Ints codes = load_codes<Bits, true>(packed, i);
    const Floats level = to_float(kOne + (absolute(codes) << kDropped)) - 1.0f;
    return to_float(to_bits(level * scale) | (codes & ~kMagnitude));
  }

  template <bool Careful>
  struct Range {
    Ints largest = all_lanes(0);
    float most;
    INLINE void observe(Floats values) { largest = greater(largest, magnitude_bits(values)); }
    INLINE void reduce() { most = to_float(largest_lane((Words)largest)); }
    INLINE bool is_ordinary() const { return true; }
  };

  template <bool Careful>
  INLINE void write_scales(const Range<Careful>& range, float* scales, float tolerance) {
    const float most = range.most;
    const bool alive = most >= kSmallestSignedScale;
    scales[0] = scale = alive ? most / (to_float(kTop) - 1.0f) : 0.0f;
    inverse = alive ? (1.0f + 0x1p-21f) / scale : 0.0f;
    scaled_tolerance = tolerance * inverse;
  }

  INLINE Ints encode(Floats values, Floats error_scale, Words random) const {
    const Floats level = to_float(magnitude_bits(values)) * inverse + 1.0f;
    const Words rounded = (Words)level + (random >> (32 - kDropped));
    // Compared as unsigned, so that a NaN of either sign sets no limit.
    const Words ceiling = (Words)(level + error_scale * scaled_tolerance);
    const Ints chosen = (Ints)lesser(lesser(rounded, ceiling), (Words)all_lanes(kTop));
    return with_sign((chosen - kOne) >> kDropped, to_bits(values));
  }
};

template <int Bits, int Octaves>
struct Unsigned {
  static constexpr int kBits = Bits, kScales = 2;
  static constexpr auto write_run = store_codes<Bits, false>;

  int32_t low, high, step;
  float inverse;

  INLINE void read_scales(const float* scales) {
    low = to_bits(scales[0]), high = to_bits(scales[1]);
    step = uint32_t(high - low) / ((1 << Bits) - 2) + 1;
  }

  INLINE Floats decode(const uint8_t* packed, int i) const {
    const Ints codes = load_codes<Bits, false>(packed, i);
    return to_float(where_nonzero(lesser(codes * step + (low - step), all_lanes(high)), codes));
  }

  // Assumes no negative zeros: the rules produce none, and quantize removes them.
  template <bool Careful>
  struct Range {
    Words largest = (Words)all_lanes(0), smallest = ~largest;
    uint32_t most, least;  // if `Careful`, the least nonzero value

    INLINE void observe(Floats values) {
      largest = greater(largest, (Words)values);
      smallest = lesser(smallest, (Words)values - Careful);
    }
    INLINE void reduce() {
      most = largest_lane(largest), least = ~largest_lane(~smallest) + Careful;
    }
    INLINE bool is_ordinary() const {
      return least >= uint32_t(to_bits(kSmallestUnsigned)) && most < uint32_t(kInfinity);
    }
  };

  template <bool Careful>
  INLINE void write_scales(const Range<Careful>& range, float* scales, float) {
    const int32_t most = range.most, least = range.least;
    const int32_t floor = most ? to_bits(kSmallestUnsigned) : 0, top = greater(most, floor);
    scales[0] = to_float(greater(least, greater(top - (Octaves << 23), floor)));
    scales[1] = to_float(top);
    read_scales(scales);
    inverse = (1.0f - 0x1p-22f) / float(step);
  }

  INLINE Ints encode(Floats values, const Floats&, Words random) const {
    const Ints raised = greater(to_bits(values), all_lanes(low));
    const Floats position = __builtin_convertvector(raised - low, Floats) * inverse;
    const Ints index = __builtin_convertvector(position, Ints), below = low + index * step;
    const Floats gap = to_float(lesser(below + step, all_lanes(high))) - to_float(below);
    const Floats uniform = to_float((Ints)(random >> 9) | kOne) - 1.0f;
    const Ints minus_up = to_float(raised) - to_float(below) > uniform * gap;
    return where_nonzero(index + 1 - minus_up, to_bits(values));
  }
};

// Writes the first `count` codes of a run. `count` is a whole number of vectors.
template <class Codec>
INLINE void write_part_of_run(uint8_t* codes, int i, const Ints* vectors, int count) {
  constexpr int kBytes = kLanes * Codec::kBits / 8;
  Ints run[kPack];
  uint8_t packed[kPack * kBytes];
  for (int v = 0; v < kPack; ++v) run[v] = vectors[v * kLanes < count ? v : 0];
  Codec::write_run(packed, 0, run);
  for (int v = 0; v < kPack - 1; ++v)
    if (v * kLanes < count)
      std::memcpy(codes + (i / kLanes + v) * kBytes, packed + v * kBytes, kBytes);
}

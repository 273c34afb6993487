// Quantize and dequantize group-wise integers. reference/integers.py explains the arithmetic.
#include "integers.h"

constexpr bool kIsHalf = std::is_same_v<Weight, float16>, kIsBrain = std::is_same_v<Weight, bfloat16>;
constexpr float kLargest = kIsHalf ? 65504.0f : kIsBrain ? 0x1.FEp127f : 0x1.FFFFFEp127f;
constexpr float kSmallestScale = kIsHalf ? 0x1p-24f : 0x1p-126f;
constexpr float kShifter = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
constexpr int kTop = (1 << kBits) - 1;

INLINE Floats absolute(Floats values) { return to_float(magnitude_bits(values)); }

// To the nearest value of the weight's type, as each of PyTorch's operators rounds.
INLINE Floats rounded(Floats values) {
  if constexpr (kIsBrain) {
    const Words bits = (Words)values;
    return (Floats)((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000);
  } else if constexpr (kIsHalf) {
#if USE_AVX2 && __F16C__
    return _mm256_cvtph_ps(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
#else
    // Adding 2^13 times the leading bit drops the 13 bits that float16 lacks.
    const Ints lead = greater(to_bits(values) & kInfinity, all_lanes(float16::kFirstNormal));
    const Floats shifter = to_float(lesser(lead, all_lanes(to_bits(65536.0f))) + (13 << 23));
    const Floats magnitude = absolute(values) + shifter - shifter;
    const Ints bits = magnitude > kLargest ? all_lanes(kInfinity) : to_bits(magnitude);
    return to_float(bits | (to_bits(values) & ~kMagnitude));
#endif
  }
  return values;
}

// `values` are rounded already, so a write without noise is exact.
INLINE void write_some(Stored* stored, int64_t count, Floats values) {
  if (__builtin_expect(count >= kLanes, 1)) return Weight::write(stored, values, Words{});
  Stored padded[kLanes];
  Weight::write(padded, values, Words{});
  std::memcpy(stored, padded, count * sizeof(Stored));
}

INLINE void write_some(uint8_t* stored, int64_t count, Floats values) {
  for (int lane = 0; lane < count; ++lane) stored[lane] = values[lane];
}

// At 4 bits, `index` and `count` are even.
INLINE Ints read_codes(const uint8_t* codes, int64_t index, int64_t count) {
  const uint8_t* bytes = codes + index * kBits / 8;
  uint8_t padded[kLanes] = {};
  if (__builtin_expect(count < kLanes, 0))
    bytes = static_cast<uint8_t*>(std::memcpy(padded, bytes, count * kBits / 8));
  if constexpr (kBits == 8) return widen<uint8_t>(bytes);
  uint32_t eights[2] = {};
  std::memcpy(eights, bytes, kLanes / 2);
  const Words first = Words{} + eights[0];
  const Words spread = kLanes <= 8 ? first : lane_numbers() < 8 ? first : Words{} + eights[1];
  return (Ints)(spread >> (lane_numbers() % 8 ^ 1) * 4 & 15);
}

INLINE void write_codes(uint8_t* codes, int64_t index, int64_t count, Ints values) {
  constexpr int kPerByte = 8 / kBits;
  uint8_t bytes[kLanes / kPerByte];
  for (int i = 0; i < kLanes / kPerByte; ++i)
    bytes[i] = kBits == 8 ? values[i] : values[kPerByte * i] << 4 | values[kPerByte * i + kPerByte - 1];
  if (__builtin_expect(count >= kLanes, 1)) std::memcpy(codes + index / kPerByte, bytes, sizeof bytes);
  else std::memcpy(codes + index / kPerByte, bytes, count / kPerByte);
}

// The groups of one vector. `zero` is the code that stands for `low`.
struct Grid {
  Floats scale, low, zero;

  // Adding a negative zero changes nothing, not even a zero's sign.
  static INLINE Grid centred(Floats scale) { return {scale, repeated(-0.0f), repeated(1 << (kBits - 1))}; }

  static INLINE Grid shifted(Floats scale, Floats offset) {
    return kZeroPoint ? Grid{scale, repeated(-0.0f), offset} : Grid{scale, offset, Floats{}};
  }

  static INLINE Grid spanning(Floats low, Floats high, bool symmetric) {
    const float steps = symmetric ? kTop / 2.0f : kTop;
    if constexpr (kZeroPoint) low = lesser(low, Floats{}), high = greater(high, Floats{});
    const Floats range = absolute(symmetric ? greater(-low, high) : high - low);
    const Floats scale = kZeroPoint ? rounded(greater(range / steps, repeated(kSmallestScale)))
                                    : lesser(rounded(rounded(1.0f / rounded(range)) * steps), repeated(kLargest));
    if (symmetric) return centred(scale);
    return shifted(scale, kZeroPoint ? lesser(-low / scale, repeated(kTop)) + kShifter - kShifter : low + 0.0f);
  }

  INLINE Grid of_lane(int lane) const { return {repeated(scale[lane]), repeated(low[lane]), repeated(zero[lane])}; }

  INLINE Ints code_at(Floats scaled) const {
    return to_bits(lesser(greater(scaled, -zero), float(kTop) - zero) + kShifter) - to_bits(kShifter - zero);
  }

  INLINE Floats decode(Ints codes) const {
    const Floats levels = __builtin_convertvector(codes, Floats) - zero;
    return kZeroPoint ? rounded(levels * scale) : rounded(rounded(levels / scale) + low);
  }

  INLINE Ints encode(Floats values, bool nearest) const {
    if (!nearest) return code_at(kZeroPoint ? values / scale : rounded(rounded(values - low) * scale));
    const Ints first = code_at(kZeroPoint ? values / scale : (values - low) * scale);
    Ints best = first;
    Floats least_error = absolute(decode(first) - values);
    for (int offset = -1; offset <= 1; offset += 2) {
      const Ints candidate = lesser(greater(first + offset, Ints{}), all_lanes(kTop));
      const Floats error = absolute(decode(candidate) - values);
      const Ints better = error < least_error;
      best = better ? candidate : best, least_error = better ? error : least_error;
    }
    return best;
  }
};

// The weight as [outer, size, inner]. A bundle is up to a vector of groups that are neighbours in
// `scales`: whole runs of elements if `inner` is 1, else columns.
struct Bundles {
  int64_t outer, size, inner;

  // visit(first group, number of groups, first element)
  template <class Visit>
  INLINE void for_each(int threads, Visit visit) const {
    const int64_t width = inner == 1 ? outer : inner, per_line = (width + kLanes - 1) / kLanes;
    share_items(per_line * (inner == 1 ? 1 : outer), size * kLanes, threads, [&](int64_t first, int64_t last) {
      for (int64_t bundle = first; bundle < last; ++bundle) {
        const int64_t line = bundle / per_line, at = bundle % per_line * kLanes;
        const int64_t element = inner == 1 ? at * size : line * size * inner + at;
        visit(line * inner + at, int(lesser<int64_t>(kLanes, width - at)), element);
      }
    });
  }

  // visit(grid, first element, how many remain) for each vector of a bundle's elements
  template <class Visit>
  INLINE void for_vectors(const Grid& grid, int count, int64_t element, Visit visit) const {
    const int64_t length = size, stride = inner;
    if (stride > 1) {
      for (int64_t i = 0; i < length; ++i) visit(grid, element + i * stride, count);
      return;
    }
    for (int lane = 0; lane < count; ++lane, element += length) {
      const Grid one = grid.of_lane(lane);
      int64_t i = 0;
      for (; i + kLanes <= length; i += kLanes) visit(one, element + i, kLanes);
      if (i < length) visit(one, element + i, length - i);
    }
  }

  INLINE void extremes(const Stored* values, int count, Floats& low, Floats& high) const {
    if (inner > 1) {
      low = high = read_some(values, count);
      for (int64_t i = 1; i < size; ++i) {
        const Floats next = read_some(values + i * inner, count);
        low = lesser(low, next), high = greater(high, next);
      }
      return;
    }
    for (int lane = 0; lane < count; ++lane, values += size) {
      Floats lows = read_some(values, size), highs = lows;
      for (int64_t i = kLanes; i < size; i += kLanes) {
        const Floats next = read_some(values + i, size - i);
        lows = lesser(lows, next), highs = greater(highs, next);
      }
      float lowest = lows[0], highest = highs[0];
      for (int i = 1; i < kLanes; ++i) lowest = lesser(lowest, lows[i]), highest = greater(highest, highs[i]);
      low[lane] = lowest, high[lane] = highest;
    }
  }
};

// A symmetric weight has no `offsets`.
extern "C" void quantize(const Stored* values, const Stored* lows, const Stored* highs, uint8_t* codes,
                         Stored* scales, Offset* offsets, bool nearest, int64_t outer, int64_t size,
                         int64_t inner, int threads) {
  const Bundles bundles{outer, size, inner};
  bundles.for_each(threads, [=](int64_t group, int count, int64_t element) {
    Floats low{}, high{};
    if (lows) low = read_some(lows + group, count), high = read_some(highs + group, count);
    else bundles.extremes(values + element, count, low, high);
    const Grid grid = Grid::spanning(low, high, !offsets);
    write_some(scales + group, count, grid.scale);
    if (offsets) write_some(offsets + group, count, kZeroPoint ? grid.zero : grid.low);
    bundles.for_vectors(grid, count, element, [=](const Grid& grid, int64_t at, int64_t left) {
      write_codes(codes, at, left, grid.encode(read_some(values + at, left), nearest));
    });
  });
}

extern "C" void dequantize(Stored* values, const uint8_t* codes, const Stored* scales, const Offset* offsets,
                           int64_t outer, int64_t size, int64_t inner, int threads) {
  const Bundles bundles{outer, size, inner};
  bundles.for_each(threads, [=](int64_t group, int count, int64_t element) {
    const Floats scale = read_some(scales + group, count);
    const Grid grid = offsets ? Grid::shifted(scale, read_some(offsets + group, count)) : Grid::centred(scale);
    bundles.for_vectors(grid, count, element, [=](const Grid& grid, int64_t at, int64_t left) {
      write_some(values + at, left, grid.decode(read_codes(codes, at, left)));
    });
  });
}

// Decodes a table format: see reference/tables.py.
extern "C" void look_up(Stored* values, const uint8_t* codes, const float* scales, const float* table,
                        int64_t outer, int64_t size, int64_t inner, int threads) {
  const Bundles bundles{outer, size, inner};
  bundles.for_each(threads, [=](int64_t group, int count, int64_t element) {
    Grid grid{};
    std::memcpy(&grid.scale, scales + group, count * sizeof(float));
    bundles.for_vectors(grid, count, element, [=](const Grid& grid, int64_t at, int64_t left) {
      const Ints found = read_codes(codes, at, left);
      Floats levels;
      for (int lane = 0; lane < kLanes; ++lane) levels[lane] = table[found[lane]];
      write_some(values + at, left, rounded(levels * grid.scale));
    });
  });
}

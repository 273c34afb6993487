// Moments to and from float32. kernels/reference/ explains the arithmetic.
//
// Decoding: a Decoder for each block. Encoding: let each block's Range observe its values and `add`
// it, `choose_scales` for all those blocks at once, `write_scales`, and then take each block's
// Encoder. What is not `Careful` saves instructions, and is valid only if `is_ordinary`.
#pragma once
#include "simd.h"

constexpr uint32_t kNearest = 1u << 31;
constexpr int kMostBlocks = 32;  // whose scales are chosen together, each in a lane
constexpr int32_t kOctave = 1 << 23;

// kernels/noise.py explains these.
INLINE Words counters_from(uint32_t first) { return first + lane_numbers() * kIndexMultiplier; }

INLINE Words noise(Words counters, int stream) {
  return (counters ^ (counters >> 15)) * kStreamMultipliers[stream];
}

struct Plain {
  static constexpr int kBits = 32, kScales = 0;

  struct Decoder {
    INLINE Decoder(const float*) {}
    INLINE bool is_ordinary() const { return true; }
    template <bool Careful>
    INLINE Floats decode(const uint8_t* codes, size_t i) const { return load<Floats>(codes + 4 * i); }
  };
  template <bool Careful>
  struct Range {
    INLINE void observe(Floats) {}
  };
  struct Encoder {
    INLINE Ints encode(Floats values, const Floats&, Words) const { return to_bits(values); }
  };

  template <bool Careful>
  INLINE void add(int, const Range<Careful>&) {}
  template <bool Careful>
  INLINE bool choose_scales(int, float) { return true; }
  INLINE Encoder encoder(int) const { return {}; }
  INLINE void write_scales(int, float*) const {}
  static INLINE void write_run(uint8_t* codes, int i, const Ints* run) {
    std::memcpy(codes + 4 * i, run, kPack * sizeof *run);
  }
};

template <int Bits, int MantissaBits>
struct Signed {
  static constexpr int kBits = Bits, kScales = 1, kDropped = 23 - MantissaBits;
  static constexpr int32_t kTop = kOne + (((1 << (Bits - 1)) - 1) << kDropped);
  static constexpr auto write_run = store_codes<Bits, true>;

  static INLINE Floats level_of(Ints magnitudes) {
    return to_float(kOne + (magnitudes << kDropped)) - 1.0f;
  }

  struct Decoder {
    float scale;
    INLINE Decoder(const float* scales) : scale(scales[0]) {}
    INLINE bool is_ordinary() const { return true; }
    template <bool Careful>
    INLINE Floats decode(const uint8_t* packed, size_t i) const {
      const Ints codes = load_codes<Bits, true>(packed, i);
      return to_float(to_bits(level_of(absolute(codes)) * scale) | (codes & ~kMagnitude));
    }
  };

  template <bool Careful>
  struct Range {
    Words largest = {};
    INLINE void observe(Floats values) { largest = greater(largest, (Words)magnitude_bits(values)); }
  };

  struct Encoder {
    float scale, inverse, scaled_tolerance;

    INLINE Ints chosen_level(Floats values, Floats error_scale, Words random) const {
      const Floats level = to_float(magnitude_bits(values)) * inverse + 1.0f;
      const Words rounded = (Words)level + (random >> (32 - kDropped));
      // Compared as unsigned, so that a NaN of either sign sets no limit.
      const Words ceiling = (Words)(level + error_scale * scaled_tolerance);
      return (Ints)lesser(lesser(rounded, ceiling), (Words)all_lanes(kTop));
    }
    INLINE Ints encode(Floats values, Floats error_scale, Words random) const {
      const Ints chosen = chosen_level(values, error_scale, random);
      return with_sign((chosen - kOne) >> kDropped, to_bits(values));
    }
    // The magnitudes that `encode`'s codes stand for.
    INLINE Floats stored(Floats values, Floats error_scale, Words random) const {
      const Ints chosen = chosen_level(values, error_scale, random);
      return (to_float(chosen & -(1 << kDropped)) - 1.0f) * scale;
    }
  };

  Words largest[kMostBlocks] = {};
  float scale[kMostBlocks], inverse[kMostBlocks], scaled_tolerance[kMostBlocks];

  template <bool Careful>
  INLINE void add(int block, const Range<Careful>& range) { largest[block] = range.largest; }

  template <bool Careful>
  INLINE bool choose_scales(int blocks, float tolerance) {
    for (int b = 0; b < blocks; b += kLanes) {
      const Floats most = (Floats)extreme_of_each<true>(largest + b);
      const Ints alive = most >= kSmallestSignedScale;
      const Floats scales = (alive ? most : Floats{} + 1.0f) / (to_float(kTop) - 1.0f);
      const Floats inverses = to_float(to_bits((1.0f + 0x1p-21f) / scales) & alive);
      store(scale + b, to_bits(scales) & alive);
      store(inverse + b, inverses);
      store(scaled_tolerance + b, inverses * tolerance);
    }
    return true;
  }

  INLINE Encoder encoder(int b) const { return {scale[b], inverse[b], scaled_tolerance[b]}; }
  INLINE void revise(int, const Floats*, int, uint32_t, int, Ints*) {}
  INLINE void write_scales(int b, float* scales) const { scales[b] = scale[b]; }
};

// With `Splits`, a block that spans more than `Octaves` has two ranges.
template <int Bits, int Octaves, bool Splits>
struct Unsigned {
  static constexpr int kBits = Bits, kScales = 2;
  static constexpr uint32_t kSteps = (1 << Bits) - 2;
  static constexpr int32_t kReach = Octaves * kOctave;
  static constexpr auto write_run = store_codes<Bits, false>;

  struct Decoder {
    int32_t low, high, step;

    INLINE Decoder(const float* scales)
        : low(to_bits(scales[0])), high(to_bits(scales[1])), step((high - low) / kSteps + 1) {}
    INLINE bool is_split() const { return Splits && high - low > kReach; }
    // A block of zeros has had no gradient so far, and will likely have none now.
    INLINE bool is_ordinary() const { return high && !is_split(); }

    template <bool Careful>
    INLINE Floats decode(const uint8_t* packed, size_t i) const {
      const Ints codes = load_codes<Bits, false>(packed, i);
      Ints point = lesser(codes * step + (low - step), all_lanes(high));
      if (Careful && is_split()) {
        const Ints start = codes > kLowerOctaves + 1 ? upper_start(high) : all_lanes(low);
        point = start + (codes - 1) * kOctave;
      }
      return to_float(where_nonzero(point, codes));
    }
  };

  // Assumes no negative zeros: the rules produce none, and quantize removes them.
  template <bool Careful>
  struct Range {
    Words largest = {}, smallest = ~largest;  // if `Careful`, one below the least nonzero value
    INLINE void observe(Floats values) {
      largest = greater(largest, (Words)values);
      smallest = lesser(smallest, (Words)values - Careful);
    }
  };

  struct Encoder {
    int32_t low, high, step;
    float inverse;

    INLINE Ints encode(Floats values, const Floats&, Words random) const {
      const Ints raised = greater(to_bits(values), all_lanes(low));
      const Floats position = __builtin_convertvector(raised - low, Floats) * inverse;
      const Ints index = __builtin_convertvector(position, Ints), below = low + index * step;
      const Floats gap = to_float(lesser(below + step, all_lanes(high))) - to_float(below);
      return code_of(values, raised, index, below, gap, random);
    }
  };

  Words largest[kMostBlocks] = {}, smallest[kMostBlocks] = {};
  int32_t least[kMostBlocks], low[kMostBlocks], high[kMostBlocks], step[kMostBlocks];
  float inverse[kMostBlocks];

  template <bool Careful>
  INLINE void add(int block, const Range<Careful>& range) {
    largest[block] = range.largest, smallest[block] = range.smallest;
  }

  // Returns false if a range that was not `Careful` has met a value that it cannot handle.
  template <bool Careful>
  INLINE bool choose_scales(int blocks, float) {
    const Ints floor = all_lanes(to_bits(kSmallestUnsigned));
    Ints odd = {};
    for (int b = 0; b < blocks; b += kLanes) {
      const Words most = extreme_of_each<true>(largest + b);
      const Ints fewest = (Ints)(extreme_of_each<false>(smallest + b) + Careful);
      odd |= ((fewest < floor) | (most >= kInfinity)) & ((Ints)lane_numbers() < blocks - b);
      const Ints top = greater((Ints)most, floor) & (most != 0), bottom = greater(fewest, floor);
      const Ints lows = lesser(greater(bottom, top - kReach), top);
      const Ints steps = (Ints)((Words)(top - lows) / kSteps) + 1;
      store(least + b, bottom), store(low + b, lows), store(high + b, top), store(step + b, steps);
      store(inverse + b, (1.0f - 0x1p-22f) / __builtin_convertvector(steps, Floats));
    }
    return Careful || !largest_lane((Words)odd);
  }

  INLINE Encoder encoder(int b) const { return {low[b], high[b], step[b], inverse[b]}; }

  // Replaces block b's codes and its low end, if two ranges suit it better than one. Without a
  // `stream` of noise it rounds to the nearest.
  INLINE void revise(int b, const Floats* values, int vectors, uint32_t counter, int stream,
                     Ints* codes) {
    if (Splits && least[b] < low[b]) split(b, values, vectors, counter, stream, codes);
  }

  INLINE void write_scales(int b, float* scales) const {
    scales[2 * b] = to_float(low[b]), scales[2 * b + 1] = to_float(high[b]);
  }

 private:
  static INLINE Ints upper_start(int32_t high) { return all_lanes(high - kSteps * kOctave); }

  static INLINE Ints code_of(Floats values, Ints raised, Ints index, Ints below, Floats gap,
                             Words random) {
    const Floats uniform = to_float((Ints)(random >> 9) | kOne) - 1.0f;
    const Ints minus_up = to_float(raised) - to_float(below) > uniform * gap;
    return where_nonzero(index + 1 - minus_up, to_bits(values));
  }

  void split(int b, const Floats* values, int vectors, uint32_t counter, int stream,
             Ints* codes) {
    const int32_t border = high[b] - kReach + kLowerOctaves * kOctave;
    const int32_t upper_low = high[b] - kUpperOctaves * kOctave;
    Ints lower = {}, balance = {};
    for (int v = 0; v < vectors; ++v)
      lower = greater(lower, to_bits(values[v]) & (to_bits(values[v]) <= border));
    const int32_t largest_lower = largest_lane((Words)lower);
    const int32_t split_low = greater(least[b], largest_lower - kLowerOctaves * kOctave);
    for (int v = 0; v < vectors; ++v) {
      const Ints bits = to_bits(values[v]);
      const Ints minus_spoiled = (bits > border) & (bits < upper_low);
      balance += kSavedPerSpoiled * minus_spoiled - ((bits >= split_low) & (bits < low[b]));
    }
    int saved = 0;
    for (int lane = 0; lane < kLanes; ++lane) saved += balance[lane];
    if (saved <= 0) return;

    low[b] = split_low;
    Words counters = counters_from(counter);
    for (int v = 0; v < vectors; ++v, counters += kLanes * kIndexMultiplier) {
      const Ints bits = to_bits(values[v]), lows = all_lanes(split_low);
      const Ints raised = greater(bits, bits > border ? all_lanes(upper_low) : lows);
      const Ints start = bits > border ? upper_start(high[b]) : lows;
      const Ints index = (raised - start) >> 23, below = start + index * kOctave;
      const Words random = stream ? noise(counters, stream) : Words{} + kNearest;
      codes[v] = code_of(values[v], raised, index, below, to_float(below), random);
    }
  }
};

// Writes `count` codes, which are a whole number of vectors.
template <class Codec>
INLINE void write_codes(uint8_t* codes, const Ints* vectors, int count) {
  int i = 0;
  for (; i + kRun <= count; i += kRun) Codec::write_run(codes, i, vectors + i / kLanes);
  if (i == count) return;
  Ints run[kPack];
  uint8_t packed[kRun * Codec::kBits / 8];
  for (int v = 0; v < kPack; ++v) run[v] = vectors[lesser(i + v * kLanes, count - 1) / kLanes];
  Codec::write_run(packed, 0, run);
  std::memcpy(codes + i * Codec::kBits / 8, packed, (count - i) * Codec::kBits / 8);
}

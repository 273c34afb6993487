// A few tokens times packed integers, in float32. For each group,
//
//   sum(x * (code / scale + min)) = sum(x * code) / scale + sum(x) * min
//
// A lane holds a 32-bit word of codes. Each code is masked where it lies, not shifted down, and
// the power of two that this leaves is taken out of the other factor: three instructions a code.
// The build defines `kGroupWords`, a power of two that divides the words of a group, and
// HALF_INPUTS, which says whether the inputs came from 16-bit floats.
#include <vector>

#include "integers.h"
#if __FMA__
#include <immintrin.h>
#endif

constexpr int kPerWord = 32 / kBits;
constexpr int kSpan = kPerWord * kLanes;  // the codes in a vector of words
constexpr int kShared = kGroupWords < kLanes ? kGroupWords : kLanes;  // lanes with one scale
constexpr int kRows = 4;                                              // that share each load of inputs

INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if LANES == 16 && __AVX512F__
  return _mm512_fmadd_ps(a, b, c);
#elif LANES == 8 && __FMA__
  return _mm256_fmadd_ps(a, b, c);
#elif USE_NEON
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// Where a word's `code` starts. The highest is shifted down, since its top bit would be a sign.
constexpr int first_bit(int code) { return kBits * (kBits == 4 ? code ^ 1 : code); }
constexpr bool is_highest(int code) { return first_bit(code) == 32 - kBits; }
constexpr float unit_of(int code) { return is_highest(code) ? 1.0f : 1.0f / (1 << first_bit(code)); }

// A code of each word, divided by its `unit_of`.
INLINE Floats code_of(Words words, int code) {
  const Words alone = is_highest(code) ? words >> first_bit(code) : words & ((1u << kBits) - 1) << first_bit(code);
  return __builtin_convertvector((Ints)alone, Floats);
}

INLINE Words read_words(const uint8_t* bytes, int64_t codes) {
  if (codes >= kSpan) return load<Words>(bytes);
  Words words{};
  std::memcpy(&words, bytes, codes * kBits / 8);
  return words;
}

INLINE float sum_lanes(Floats values) {
  float total = 0;
  for (int lane = 0; lane < kLanes; ++lane) total += values[lane];
  return total;
}

INLINE int64_t padded_to(int64_t count, int multiple) { return (count + multiple - 1) / multiple * multiple; }

struct Packed {
  const uint8_t* codes;
  const Stored* scales;
  const Offset* offsets;
  int64_t rows, cols, size;

  // What a code of 1 adds, and what a code of 0 stands for.
  INLINE void read_grid(int64_t group, int64_t count, Floats& step, Floats& low) const {
    const Floats scale = read_some(scales + group, count);
    step = kZeroPoint ? scale : 1.0f / scale;
    if (!offsets) low = step * float(-(1 << (kBits - 1)));
    else low = kZeroPoint ? -step * read_some(offsets + group, count) : read_some(offsets + group, count);
  }
  INLINE const uint8_t* address(int64_t row, int64_t col) const { return codes + (row * cols + col) * kBits / 8; }
};

#if (USE_AVX2 || USE_AVX512 || USE_NEON) && HALF_INPUTS
typedef uint16_t Halves __attribute__((vector_size(sizeof(Words))));

// For each word, the sum of the products of its two halves.
struct PairSums {
#if USE_NEON
  Ints low{}, high{};
  INLINE void add(Halves codes, Ints inputs) {
    low = vmlal_s16(low, vget_low_s16((int16x8_t)codes), vget_low_s16((int16x8_t)inputs));
    high = vmlal_high_s16(high, (int16x8_t)codes, (int16x8_t)inputs);
  }
  INLINE Ints total() const { return vpaddq_s32(low, high); }
#else
  Ints sums{};
  INLINE void add(Halves codes, Ints inputs) {
#if USE_AVX512
    sums += (Ints)_mm512_madd_epi16((__m512i)codes, (__m512i)inputs);
#else
    sums += (Ints)_mm256_madd_epi16((__m256i)codes, (__m256i)inputs);
#endif
  }
  INLINE Ints total() const { return sums; }
#endif
};

INLINE int32_t nearest(float value) {
#if USE_NEON
  return vcvtns_s32_f32(value);
#else
  return _mm_cvtss_si32(_mm_set_ss(value));
#endif
}

// The inputs that meet a vector of words, as 16-bit integers with a unit for each word. That is
// finer than their own type, and one instruction then multiplies and adds two codes.
struct Inputs {
  Ints pairs[kPerWord / 2];
  Floats units;

  // Takes one word's inputs, and returns the sum of what it holds of them.
  INLINE float set(int lane, const float* inputs) {
    int32_t largest = to_bits(1e-30f), sum = 0;  // as bits, so that a NaN wins
    for (int code = 0; code < kPerWord; ++code) largest = greater(largest, to_bits(inputs[code]) & kMagnitude);
    const float inverse = 32767 / to_float(largest);
    for (int code = 0; code < kPerWord; ++code) {
      const int16_t level = nearest(inputs[code] * inverse);
      pairs[first_bit(code) % 16 / kBits][lane] |= uint32_t(uint16_t(level)) << (first_bit(code) & 16);
      sum += level;
    }
    units[lane] = to_float(largest) / 32767;
    return sum * units[lane];
  }

  INLINE Floats dot(Words words) const {
    PairSums sums;
#pragma GCC unroll 4
    for (int pair = 0; pair < kPerWord / 2; ++pair) {
      Halves codes = (Halves)words >> pair * kBits;
      if (pair < kPerWord / 2 - 1) codes &= (1 << kBits) - 1;
      sums.add(codes, pairs[pair]);
    }
    return __builtin_convertvector(sums.total(), Floats) * units;
  }
};
#else
// The inputs that meet a vector of words, in the order in which the codes come out.
struct Inputs {
  Floats by_code[kPerWord];

  INLINE float set(int lane, const float* inputs) {
    float sum = 0;
    for (int code = 0; code < kPerWord; ++code) by_code[code][lane] = inputs[code] * unit_of(code), sum += inputs[code];
    return sum;
  }

  INLINE Floats dot(Words words) const {
    Floats sum = code_of(words, 0) * by_code[0];
#pragma GCC unroll 8
    for (int code = 1; code < kPerWord; ++code) sum = multiply_add(code_of(words, code), by_code[code], sum);
    return sum;
  }
};
#endif

struct Token {
  std::vector<Inputs> spans;
  std::vector<float> sums;  // of each group

  Token(const float* inputs, int64_t cols, int64_t size)
      : spans(padded_to(cols, kSpan) / kSpan), sums(padded_to(cols / size, kLanes)) {
    for (int64_t group = 0, word = 0; group < cols / size; ++group)
      for (; word * kPerWord < (group + 1) * size; ++word)
        sums[group] += spans[word / kLanes].set(word % kLanes, inputs + word * kPerWord);
  }
};

// Adds a vector of words from each row. `groups` names the group of each run of `kShared` lanes.
INLINE void add_span(const Words (&words)[kRows], const Inputs& inputs, const float* steps,
                     const int64_t* groups, Floats (&totals)[kRows]) {
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r) {
    Floats step = repeated(steps[groups[0] + r * kLanes]);
#pragma GCC unroll 16
    for (int run = 1; run < kLanes / kShared; ++run)
      step = (Ints)lane_numbers() >= run * kShared ? repeated(steps[groups[run] + r * kLanes]) : step;
    totals[r] = multiply_add(inputs.dot(words[r]), step, totals[r]);
  }
}

// out[token, row] = inputs[token] . weight[row], for groups that run along the rows.
extern "C" void multiply_rows(const float* inputs, float* out, int64_t count, const uint8_t* codes,
                              const Stored* scales, const Offset* offsets, int64_t rows, int64_t cols,
                              int64_t size, int threads) {
  const Packed weight{codes, scales, offsets, rows, cols, size};
  const int64_t groups = cols / size, spans = cols / kSpan;
  constexpr int kRuns = kLanes / kShared;
  std::vector<Token> tokens;
  for (int64_t t = 0; t < count; ++t) tokens.emplace_back(inputs + t * cols, cols, size);
  // A block's grids are stored as [vector of groups, row, lane].
  std::vector<int64_t> places((spans + 1) * kRuns);
  for (size_t run = 0; run < places.size(); ++run) {
    const int64_t group = lesser<int64_t>(run * kShared * kPerWord / size, groups - 1);
    places[run] = group / kLanes * kLanes * kRows + group % kLanes;
  }

  share_items((rows + kRows - 1) / kRows, kRows * cols * count / 4, threads, [&](int64_t first, int64_t last) {
    std::vector<Floats> steps(padded_to(groups, kLanes) / kLanes * kRows), lows(steps.size());
    const float* const step = reinterpret_cast<const float*>(steps.data());
    for (int64_t top = first * kRows; top < last * kRows; top += kRows) {
      const uint8_t* starts[kRows];
      for (int r = 0; r < kRows; ++r) {
        const int64_t row = lesser(top + r, rows - 1);  // a short block repeats its last row
        starts[r] = weight.address(row, 0);
        for (int64_t group = 0, at = r; group < groups; group += kLanes, at += kRows)
          weight.read_grid(row * groups + group, groups - group, steps[at], lows[at]);
      }
      const uint8_t* const ahead = weight.address(lesser(top + kRows, greater<int64_t>(rows - kRows, 0)), 0);
      for (int64_t t = 0; t < count; ++t) {
        const Inputs* const token = tokens[t].spans.data();
        const int64_t* const place = places.data();
        Floats totals[kRows] = {};
        Words words[kRows];
        for (int64_t span = 0; span < spans; ++span) {
          // Four short streams defeat the processor's own prefetching.
          for (size_t line = 0; line < sizeof words; line += 64) __builtin_prefetch(ahead + span * sizeof words + line);
          for (int r = 0; r < kRows; ++r) words[r] = load<Words>(starts[r] + span * sizeof(Words));
          add_span(words, token[span], step, place + span * kRuns, totals);
        }
        if (const int64_t left = cols - spans * kSpan) {
          for (int r = 0; r < kRows; ++r) words[r] = read_words(starts[r] + spans * sizeof(Words), left);
          add_span(words, token[spans], step, place + spans * kRuns, totals);
        }
        for (int64_t group = 0, at = 0; group < groups; group += kLanes, at += kRows)
          for (int r = 0; r < kRows; ++r)
            totals[r] = multiply_add(lows[at + r], load<Floats>(&tokens[t].sums[group]), totals[r]);
        for (int r = 0; r < kRows; ++r) out[t * rows + lesser(top + r, rows - 1)] = sum_lanes(totals[r]);
      }
    }
  });
}

// out[token, col] = inputs[token] . weight[:, col], for groups that run down the columns.
// `out` starts as zeros.
extern "C" void multiply_columns(const float* inputs, float* out, int64_t count, const uint8_t* codes,
                                 const Stored* scales, const Offset* offsets, int64_t rows, int64_t cols,
                                 int64_t size, int threads) {
  const Packed weight{codes, scales, offsets, rows, cols, size};
  share_items((cols + kSpan - 1) / kSpan, kSpan * rows * count / 4, threads, [&](int64_t first, int64_t last) {
    for (int64_t top = 0; top < rows; top += size)
      for (int64_t col = first * kSpan; col < last * kSpan; col += kSpan) {
        const int width = lesser<int64_t>(kSpan, cols - col);
        Floats steps[kPerWord], lows[kPerWord];
        for (int i = 0; i < width; i += kLanes)
          weight.read_grid(top / size * cols + col + i, width - i, steps[i / kLanes], lows[i / kLanes]);
        for (int64_t t = 0; t < count; ++t) {
          Floats sums[kPerWord] = {};
          float input_sum = 0, ordered[kSpan];
          for (int64_t row = top; row < top + size; ++row) {
            const Words words = read_words(weight.address(row, col), width);
            const float input = inputs[t * rows + row];
            input_sum += input;
#pragma GCC unroll 8
            for (int code = 0; code < kPerWord; ++code)
              sums[code] = multiply_add(code_of(words, code), repeated(input * unit_of(code)), sums[code]);
          }
          for (int code = 0; code < kPerWord; ++code)
            for (int lane = 0; lane < kLanes; ++lane) ordered[lane * kPerWord + code] = sums[code][lane];
          const float *step = reinterpret_cast<float*>(steps), *low = reinterpret_cast<float*>(lows);
          for (int i = 0; i < width; ++i) out[t * cols + col + i] += ordered[i] * step[i] + input_sum * low[i];
        }
      }
  });
}

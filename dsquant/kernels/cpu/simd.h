// Vectors of the processor's width, through the vector extensions of GCC and Clang.
// Intrinsics appear only where the compilers' own code for the generic form is poor.
#pragma once
#include <cstdint>
#include <cstring>
#include <utility>

#define INLINE inline __attribute__((always_inline))

#ifndef LANES
#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX2__)
#define LANES 8
#else
#define LANES 4
#endif
#endif

#define USE_AVX2 (LANES == 8 && __AVX2__)
#define USE_AVX512 (LANES == 16 && __AVX512BW__)
#define USE_NEON (LANES == 4 && __aarch64__)
#if USE_AVX2 || USE_AVX512
#include <immintrin.h>
#elif USE_NEON
#include <arm_neon.h>
#endif

constexpr int kLanes = LANES;
constexpr int kPack = 4;  // vectors whose codes are packed together
constexpr int kRun = kPack * kLanes;

template <class T>
struct VectorOf {
  typedef T Type __attribute__((vector_size(kLanes * sizeof(T))));
};
using Floats = VectorOf<float>::Type;
using Ints = VectorOf<int32_t>::Type;
using Words = VectorOf<uint32_t>::Type;

constexpr int32_t kOne = 0x3F800000, kInfinity = 0x7F800000, kNan = 0x7FC00000;
constexpr int32_t kMagnitude = 0x7FFFFFFF;

template <class T>
INLINE T load(const void* address) {
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

template <class T>
INLINE void store(void* address, T value) { std::memcpy(address, &value, sizeof value); }

INLINE int32_t to_bits(float value) { return load<int32_t>(&value); }
INLINE float to_float(int32_t bits) { return load<float>(&bits); }
INLINE Ints to_bits(Floats values) { return (Ints)values; }
INLINE Floats to_float(Ints bits) { return (Floats)bits; }
INLINE Ints magnitude_bits(Floats values) { return to_bits(values) & kMagnitude; }

template <class T>
INLINE T lesser(T a, T b) { return a < b ? a : b; }

template <class T>
INLINE T greater(T a, T b) { return a > b ? a : b; }

INLINE Ints all_lanes(int32_t value) { return Ints{} + value; }

INLINE Words lane_numbers() {
  Words numbers;
  for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

INLINE uint32_t largest_lane(Words words) {
#if USE_AVX512
  return _mm512_reduce_max_epu32((__m512i)words);
#elif USE_AVX2
  __m128i half = _mm256_extracti128_si256((__m256i)words, 1);
  half = _mm_max_epu32(half, _mm256_castsi256_si128((__m256i)words));
  half = _mm_max_epu32(half, _mm_shuffle_epi32(half, 0x4E));
  return _mm_cvtsi128_si32(_mm_max_epu32(half, _mm_shuffle_epi32(half, 0xB1)));
#elif USE_NEON
  return vmaxvq_u32(words);
#else
  uint32_t largest = 0;
  for (int lane = 0; lane < kLanes; ++lane) largest = greater(largest, words[lane]);
  return largest;
#endif
}

template <int... Lanes>
INLINE Words shuffle(Words a, Words b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Lanes...);
#else
  return __builtin_shuffle(a, b, Ints{Lanes...});
#endif
}

// Lanes without `Bit` compare two of a's, and the others two of b's.
template <bool Largest, int Bit, int... L>
INLINE Words fold(Words a, Words b, std::integer_sequence<int, L...>) {
  const Words first = shuffle<(L & Bit ? kLanes + L - Bit : L)...>(a, b);
  const Words second = shuffle<(L & Bit ? kLanes + L : L + Bit)...>(a, b);
  return Largest ? greater(first, second) : lesser(first, second);
}

// Lane k is the largest or the smallest lane of vectors[k].
template <bool Largest, int Count = kLanes>
INLINE Words extreme_of_each(const Words* vectors) {
  if constexpr (Count == 1) {
    return vectors[0];
  } else {
    const Words a = extreme_of_each<Largest, Count / 2>(vectors);
    const Words b = extreme_of_each<Largest, Count / 2>(vectors + Count / 2);
    return fold<Largest, Count / 2>(a, b, std::make_integer_sequence<int, kLanes>());
  }
}

INLINE Floats square_root(Floats values) {
#if USE_AVX512
  return _mm512_sqrt_ps(values);
#elif USE_AVX2
  return _mm256_sqrt_ps(values);
#else
  for (int lane = 0; lane < kLanes; ++lane) values[lane] = __builtin_sqrtf(values[lane]);
  return values;
#endif
}

INLINE Ints absolute(Ints values) { return values < 0 ? -values : values; }

// `values` must be zero wherever `signs` are.
INLINE Ints with_sign(Ints values, Ints signs) {
#if USE_AVX2
  return (Ints)_mm256_sign_epi32((__m256i)values, (__m256i)signs);
#else
  return signs < 0 ? -values : values;
#endif
}

// `tested` must not be negative.
INLINE Ints where_nonzero(Ints values, Ints tested) {
#if USE_AVX512
  const __mmask16 kept = _mm512_test_epi32_mask((__m512i)tested, (__m512i)tested);
  return (Ints)_mm512_maskz_mov_epi32(kept, (__m512i)values);
#elif USE_AVX2
  return (Ints)_mm256_sign_epi32((__m256i)values, (__m256i)tested);
#else
  return values & (tested != 0);
#endif
}

// One vector of 8-bit or 16-bit integers, widened.
template <class T>
INLINE Ints widen(const void* address) {
#if USE_AVX512
  if constexpr (sizeof(T) == 2) {
    const __m256i halves = load<__m256i>(address);
    return (Ints)(T(-1) < 0 ? _mm512_cvtepi16_epi32(halves) : _mm512_cvtepu16_epi32(halves));
  }
  const __m128i bytes = load<__m128i>(address);
  return (Ints)(T(-1) < 0 ? _mm512_cvtepi8_epi32(bytes) : _mm512_cvtepu8_epi32(bytes));
#elif USE_AVX2
  if constexpr (sizeof(T) == 2) {
    const __m128i halves = load<__m128i>(address);
    return (Ints)(T(-1) < 0 ? _mm256_cvtepi16_epi32(halves) : _mm256_cvtepu16_epi32(halves));
  }
  const __m128i bytes = _mm_loadl_epi64(static_cast<const __m128i*>(address));
  return (Ints)(T(-1) < 0 ? _mm256_cvtepi8_epi32(bytes) : _mm256_cvtepu8_epi32(bytes));
#elif USE_NEON
  if constexpr (sizeof(T) == 2)
    return T(-1) < 0 ? (Ints)vmovl_s16(load<int16x4_t>(address)) : (Ints)vmovl_u16(load<uint16x4_t>(address));
  const uint32x2_t bytes = {load<uint32_t>(address), 0};
  return T(-1) < 0 ? (Ints)vmovl_s16(vget_low_s16(vmovl_s8((int8x8_t)bytes)))
                   : (Ints)vmovl_u16(vget_low_u16(vmovl_u8((uint8x8_t)bytes)));
#else
  return __builtin_convertvector(load<typename VectorOf<T>::Type>(address), Ints);
#endif
}

INLINE void store_halves(uint16_t* address, Ints values) {
#if USE_AVX512
  store(address, _mm512_cvtepi32_epi16((__m512i)values));
#elif USE_AVX2
  const __m256i wide = (__m256i)values;
  store(address, _mm_packus_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1)));
#else
  store(address, __builtin_convertvector(values, VectorOf<uint16_t>::Type));
#endif
}

INLINE void store_low_bytes(uint8_t* address, Ints values) {
#if USE_AVX512
  store(address, _mm512_cvtepi32_epi8((__m512i)values));
#elif USE_AVX2
  const __m256i fours = _mm256_shuffle_epi8((__m256i)values, _mm256_set1_epi32(0x0C080400));
  const __m128i eight = _mm_unpacklo_epi32(_mm256_castsi256_si128(fours), _mm256_extracti128_si256(fours, 1));
  _mm_storel_epi64(reinterpret_cast<__m128i*>(address), eight);
#elif USE_NEON
  store(address, ((Words)vqtbl1q_u8((uint8x16_t)values, (uint8x16_t)all_lanes(0x0C080400)))[0]);
#else
  store(address, __builtin_convertvector(values, VectorOf<uint8_t>::Type));
#endif
}

// The codes of elements `i` onward. At 4 bits an even element is the low half of its byte.
template <int Bits, bool IsSigned>
INLINE Ints load_codes(const uint8_t* codes, size_t i) {
  if constexpr (Bits == 8) {
    return IsSigned ? widen<int8_t>(codes + i) : widen<uint8_t>(codes + i);
  } else {
#if USE_NEON
    const Words spread = (Words)vdupq_n_u16(load<uint16_t>(codes + i / 2));
#else
    uint32_t eights[2] = {};
    std::memcpy(eights, codes + i / 2, kLanes / 2);
    const Words first = Words{} + eights[0];
    const Words spread = kLanes <= 8 ? first : lane_numbers() < 8 ? first : Words{} + eights[1];
#endif
    const Words raised = spread << (28 - lane_numbers() % 8 * 4);
    return IsSigned ? (Ints)raised >> 28 : (Ints)(raised >> 28);
  }
}

template <int Bits, bool IsSigned>
INLINE void store_codes(uint8_t* codes, int i, const Ints* run) {
#if USE_AVX512
  const __m512i first = _mm512_packs_epi32((__m512i)run[0], (__m512i)run[1]);
  const __m512i second = _mm512_packs_epi32((__m512i)run[2], (__m512i)run[3]);
  const __m512i bytes = _mm512_permutexvar_epi32(
      _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15),
      IsSigned ? _mm512_packs_epi16(first, second) : _mm512_packus_epi16(first, second));
  if constexpr (Bits == 8) return store(codes + i, bytes);
  const __m512i pairs = _mm512_maddubs_epi16(bytes & _mm512_set1_epi8(15), _mm512_set1_epi16(0x1001));
  store(codes + i / 2, _mm512_cvtepi16_epi8(pairs));
#elif USE_AVX2
  const __m256i first = _mm256_packs_epi32((__m256i)run[0], (__m256i)run[1]);
  const __m256i second = _mm256_packs_epi32((__m256i)run[2], (__m256i)run[3]);
  const __m256i bytes = _mm256_permutevar8x32_epi32(
      IsSigned ? _mm256_packs_epi16(first, second) : _mm256_packus_epi16(first, second),
      _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
  if constexpr (Bits == 8) return store(codes + i, bytes);
  const __m256i pairs = _mm256_maddubs_epi16(bytes & _mm256_set1_epi8(15), _mm256_set1_epi16(0x1001));
  store(codes + i / 2,
        _mm_packus_epi16(_mm256_castsi256_si128(pairs), _mm256_extracti128_si256(pairs, 1)));
#elif USE_NEON
  const uint16x8_t first = vuzp1q_u16((uint16x8_t)run[0], (uint16x8_t)run[1]);
  const uint16x8_t second = vuzp1q_u16((uint16x8_t)run[2], (uint16x8_t)run[3]);
  const uint16x8_t pairs = (uint16x8_t)vuzp1q_u8((uint8x16_t)first, (uint8x16_t)second);
  if constexpr (Bits == 8) return store(codes + i, pairs);
  store(codes + i / 2, vsli_n_u8(vmovn_u16(pairs), vshrn_n_u16(pairs, 8), 4));
#else
  uint8_t bytes[kRun];
  for (int v = 0; v < kPack; ++v)
    store(bytes + v * kLanes, __builtin_convertvector(run[v], VectorOf<uint8_t>::Type));
  if constexpr (Bits == 8) std::memcpy(codes + i, bytes, kRun);
  else
    for (int j = 0; j < kRun / 2; ++j) codes[i / 2 + j] = (bytes[2 * j] & 15) | bytes[2 * j + 1] << 4;
#endif
}

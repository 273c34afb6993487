// What the integer weights' codec and product share. The build defines `Weight`, `kBits` and
// `kZeroPoint`.
#pragma once
#include <type_traits>

#include "weights.h"

using Stored = Weight::Stored;
using Offset = std::conditional_t<kZeroPoint, uint8_t, Stored>;  // a group's zero point, or minimum

INLINE Floats repeated(float value) { return to_float(all_lanes(to_bits(value))); }

// Up to a vector of stored floats. Lanes past `count` repeat the first.
INLINE Floats read_some(const Stored* stored, int64_t count) {
  if (__builtin_expect(count >= kLanes, 1)) return Weight::read(stored);
  Stored padded[kLanes];
  for (int lane = 0; lane < kLanes; ++lane) padded[lane] = stored[lane < count ? lane : 0];
  return Weight::read(padded);
}

INLINE Floats read_some(const uint8_t* stored, int64_t count) {
  uint8_t padded[kLanes] = {};
  if (count < kLanes) stored = static_cast<uint8_t*>(std::memcpy(padded, stored, count));
  return __builtin_convertvector(widen<uint8_t>(stored), Floats);
}

// Hands out spans of items. No result depends on which thread takes which.
template <class Work>
void share_items(int64_t items, int64_t elements_each, int threads, Work work) {
  constexpr int64_t kFewestElements = 1 << 16, kSpansPerThread = 8;
  const int64_t span = greater(kFewestElements / elements_each, items / (threads * kSpansPerThread)) + 1;
#pragma omp parallel for num_threads(threads) schedule(dynamic) if (items > span)
  for (int64_t first = 0; first < items; first += span) work(first, lesser(first + span, items));
}

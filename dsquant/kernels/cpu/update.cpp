// The fused update of many tensors. The build defines `Weight`, `Grad`, `Codecs`, `kBlock`, `RULE`
// and `Copy`, the type of the weight's 16-bit copy or void.
//
// Each block takes two loops, because its new scales depend on all its new moments. Between them
// the moments stay in the L1 cache, so memory is read and written once. The next block's first loop
// runs in between, which hides the latency of the divisions that make the scales.
#include "blocks.h"
#include "rules.h"

constexpr int kMoments = std::tuple_size_v<Codecs>, kVectors = kBlock / kLanes;

template <size_t K>
using CodecOf = std::tuple_element_t<K, Codecs>;

struct Pointers {
  Weight::Stored* weight;
  const Grad::Stored* grad;
  uint8_t* correction;
  struct {
    uint8_t* codes;
    float* scales;
  } moments[kMoments];
};

// Job.table_row() in kernels/jobs.py.
struct Job {
  int64_t rows, cols, key, origin, row_stride;
  Pointers data;
};

INLINE Words noise(Words counters, int stream) {
  return (counters ^ (counters >> 15)) * kStreamMultipliers[stream];
}

// A block between its two loops. `count` is a whole number of vectors.
struct Pending {
  Floats moments[kMoments][kVectors], carries[kVectors];
  Codecs codecs;
  Pointers data;
  int count;
  uint32_t counter;
};

INLINE void prefetch(const void* block, int i, int bits) {
  constexpr size_t kAhead = 1024;  // elements
  if (bits) __builtin_prefetch(static_cast<const char*>(block) + (kAhead + i) * bits / 8);
}

INLINE Elements read_inputs(const Scalars& s, const Pointers& data, int i) {
  Elements e = {};
  e.weight = Weight::read(data.weight, data.correction, i);
  e.grad = Grad::read(data.grad + i) * s.grad_sign;
  return e;
}

// The fast path does not handle zero, tiny and non-finite gradients. It needs an unsigned moment,
// whose range shows afterwards whether the block had any and must be done again.
template <size_t... K>
constexpr bool has_fast_path(std::index_sequence<K...>) {
  return ((CodecOf<K>::kScales == 2) || ...);
}

// The first loop. Writes only `block` and the scales. If the fast path (not `Careful`) does not fit
// the block, it returns false and leaves the scales as they were.
template <bool Careful, size_t... K>
INLINE bool advance(const Scalars& s, Pending& block, std::index_sequence<K...>) {
  const Pointers data = block.data;  // local copies, so that stores cannot alias them
  const int count = block.count;
  Codecs codecs;
  std::tuple<typename CodecOf<K>::template Range<Careful>...> ranges;
  (std::get<K>(codecs).read_scales(data.moments[K].scales), ...);
  for (int i = 0, v = 0; i < count; i += kLanes, ++v) {
    prefetch(data.weight, i, 8 * sizeof *data.weight);  // `finish` prefetches the gradient
    Elements e = read_inputs(s, data, i);
    ((e.moments[K] = std::get<K>(codecs).decode(data.moments[K].codes, i)), ...);
    RULE::advance<Careful>(s, e);
    if constexpr (Careful) {
      const Ints bad = magnitude_bits(e.grad) > to_bits(0x1p64f) - 1;  // its square is not finite
      e.carry = to_float(to_bits(e.carry) | (magnitude_bits(e.grad) >= kInfinity));
      ((e.moments[K] = to_float(to_bits(e.moments[K]) & ~bad)), ...);
    }
    block.carries[v] = e.carry;
    ((block.moments[K][v] = e.moments[K]), ...);
    (std::get<K>(ranges).observe(e.moments[K]), ...);
  }
  (std::get<K>(ranges).reduce(), ...);
  if (!Careful && !(std::get<K>(ranges).is_ordinary() && ...)) return false;
  const float tolerances[] = {s.first_tolerance, s.second_tolerance, s.third_tolerance};
  (std::get<K>(block.codecs)
       .write_scales(std::get<K>(ranges), data.moments[K].scales, tolerances[K]),
   ...);
  return true;
}

// The second loop: writes the weights and the codes.
template <size_t... K>
INLINE void finish(const Scalars& s, const Pending& block, std::index_sequence<K...>) {
  const Pointers data = block.data;
  const Codecs codecs = block.codecs;
  const int count = block.count;
  Words counters = block.counter + lane_numbers() * kIndexMultiplier;
  Ints codes[kMoments][kVectors];
  int v = 0;
  for (int i = 0; i < count; i += kLanes, ++v, counters += kLanes * kIndexMultiplier) {
    prefetch(data.grad, i, 8 * sizeof *data.grad);
    Elements e = read_inputs(s, data, i);
    e.carry = block.carries[v];
    ((e.moments[K] = block.moments[K][v]), ...);
    RULE::apply(s, e);
    Weight::write(data.weight, data.correction, i, e.weight, noise(counters, 0));
    ((codes[K][v] =
          std::get<K>(codecs).encode(e.moments[K], e.error_scales[K], noise(counters, K + 1))),
     ...);
  }

  int i = 0;
  for (; i + kRun <= count; i += kRun) {
    prefetch(data.correction, i, Weight::kCorrectionBits);
    (prefetch(data.moments[K].codes, i, CodecOf<K>::kBits), ...);
    (CodecOf<K>::write_run(data.moments[K].codes, i, codes[K] + i / kLanes), ...);
  }
  if (i < count)
    (write_part_of_run<CodecOf<K>>(data.moments[K].codes, i, codes[K] + i / kLanes, count - i),
     ...);
}

// `weights` are a finished block's, still in the first-level cache and padded to whole vectors.
template <class Half, class Stored>
INLINE void write_copy(const Stored* weights, uint16_t* copy, const Block& at) {
  if constexpr (!std::is_void_v<Half>) {
    static_assert(std::is_same_v<Stored, float>, "only a float32 weight has a 16-bit copy");
    copy += at.element;
    int i = 0;
    for (; i + kLanes <= at.count; i += kLanes) {
      prefetch(copy, i, 16);
      Half::write_nearest(copy + i, load<Floats>(weights + i));
    }
    if (i < at.count) {
      uint16_t rest[kLanes];
      Half::write_nearest(rest, load<Floats>(weights + i));
      std::memcpy(copy + i, rest, (at.count - i) * sizeof *rest);
    }
  }
}

template <size_t... K>
static void update_blocks(const Scalars& scalars, const Job& job, uint16_t* copy,
                          uint32_t step_seed, int64_t first, int64_t last,
                          std::index_sequence<K...> moments) {
  const Scalars s = scalars;
  const Grid grid{job.rows, job.cols, kBlock};
  const uint32_t seed = (step_seed ^ uint32_t(job.key)) * kSeedMultiplier;
  // A block that ends inside a vector is updated in padded copies.
  struct Slot {
    Pending block;
    bool padded;
    Pointers original;
    Padded weight, grad, correction, codes[kMoments];
  } slots[2];

  Block at = grid.block_at(first), before = at;
  for (int64_t index = first; index <= last; ++index, before = at, at = grid.block_after(at)) {
    if (index < last) {
      Slot& slot = slots[index & 1];
      const uint32_t element = job.origin + uint32_t(at.row) * uint32_t(job.row_stride) + at.col;
      const Pointers data{job.data.weight + at.element,
                          job.data.grad + at.element,
                          job.data.correction + at.element * Weight::kCorrectionBits / 8,
                          {{job.data.moments[K].codes + grid.code_offset<CodecOf<K>>(at),
                            job.data.moments[K].scales + index * CodecOf<K>::kScales}...}};
      slot.block.data = data;
      slot.block.count = (at.count + kLanes - 1) / kLanes * kLanes;
      slot.block.counter = seed + element * kIndexMultiplier;
      if ((slot.padded = at.count % kLanes)) {
        slot.original = data;
        slot.block.data = {slot.weight.fill(data.weight, at.count),
                           slot.grad.fill(data.grad, at.count),
                           slot.correction.fill(data.correction, at.count, Weight::kCorrectionBits),
                           {{slot.codes[K].fill(data.moments[K].codes, at.count, CodecOf<K>::kBits),
                             data.moments[K].scales}...}};
      }
      // A zero scale means that all gradients so far were zero, so the fast path would likely fail.
      const bool fast = has_fast_path(moments) &&
                        ((CodecOf<K>::kScales != 2 || data.moments[K].scales[1]) && ...);
      if (!fast || !advance<false>(s, slot.block, moments)) advance<true>(s, slot.block, moments);
    }
    if (index > first) {
      const Slot& slot = slots[~index & 1];
      finish(s, slot.block, moments);
      write_copy<Copy>(slot.block.data.weight, copy, before);
      if (slot.padded) {
        slot.weight.drain(slot.original.weight);
        slot.correction.drain(slot.original.correction);
        (slot.codes[K].drain(slot.original.moments[K].codes), ...);
      }
    }
  }
}

// `starts` holds the number of blocks before each job, and then the total.
extern "C" void update(const Scalars* scalars, uint32_t step_seed, const Job* jobs,
                       const int64_t* starts, uint16_t* const* copies, int64_t count, int threads) {
  share_blocks(starts[count], kBlock, threads, [&](int64_t first, int64_t last) {
    int64_t j = 0;
    while (starts[j + 1] <= first) ++j;
    for (; first < last; first = starts[++j])
      update_blocks(*scalars, jobs[j], copies[j], step_seed, first - starts[j],
                    lesser(last, starts[j + 1]) - starts[j], std::make_index_sequence<kMoments>());
  });
}

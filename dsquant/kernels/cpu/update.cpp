// The fused update of many tensors. The build defines `Weight`, `Grad`, `Codecs`, `kBlock`, `RULE`.
//
// A block takes two loops, since its new scales depend on all its new moments. Those wait in the
// first-level cache, so memory is read and written once.
#include "blocks.h"
#include "rules.h"

constexpr int kMoments = std::tuple_size_v<Codecs>;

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

// Encoding touches no new memory, so it fetches a later block meanwhile.
INLINE void prefetch_run(const void* block, int i, int bits) {
  const uintptr_t start = reinterpret_cast<uintptr_t>(block) + (2 * kBlock + i) * bits / 8;
  for (int line = 0; line < kRun * bits / 8; line += 64)
    __builtin_prefetch(reinterpret_cast<const void*>(start + line));
}

// `count` is a whole number of runs.
template <size_t... K>
__attribute__((noinline)) static void update_block(const Scalars& scalars, const Pointers& pointers,
                                                   int count, uint32_t counter,
                                                   std::index_sequence<K...>) {
  const Scalars s = scalars;  // copies, which no store can alias
  const Pointers data = pointers;
  const Words first_counters = counter + lane_numbers() * kIndexMultiplier;
  Floats moments[kMoments][kLargestBlock / kLanes], yardsticks[kMoments][kLargestBlock / kLanes];
  Codecs codecs;

  (std::get<K>(codecs).read_scales(data.moments[K].scales), ...);
  Words counters = first_counters;
  for (int i = 0, v = 0; i < count; i += kLanes, ++v, counters += kLanes * kIndexMultiplier) {
    Elements e{Weight::read(data.weight, data.correction, i), Grad::read(data.grad + i) * s.grad_sign,
               {std::get<K>(codecs).decode(data.moments[K].codes, i)...}, {}, {}};
    RULE(s, e);
    const Ints bad = magnitude_bits(e.grad) > to_bits(0x1p64f) - 1;  // its square is not finite
    if (__builtin_expect(maybe_any_lane(bad), 0)) {
      e.weight = to_float(to_bits(e.weight) | bad);
      ((e.moments[K] = to_float(to_bits(e.moments[K]) & ~bad)), ...);
    }
    Weight::write(data.weight, data.correction, i, e.weight, noise(counters, 0));
    ((moments[K][v] = e.moments[K]), ...);
    (std::get<K>(codecs).observe(moments[K][v]), ...);
    ((CodecOf<K>::kHasSlack ? void(yardsticks[K][v] = e.yardsticks[K]) : void()), ...);
  }

  const float slacks[] = {s.slack1, s.slack2, s.slack3};
  (std::get<K>(codecs).write_scales(data.moments[K].scales, slacks[K]), ...);
  counters = first_counters;
  for (int i = 0, v = 0; i < count; i += kRun) {
    prefetch_run(data.weight, i, 8 * sizeof *data.weight);
    prefetch_run(data.grad, i, 8 * sizeof *data.grad);
    (prefetch_run(data.moments[K].codes, i, CodecOf<K>::kBits), ...);
    Ints runs[kMoments][kPack];
#pragma GCC unroll 4
    for (int part = 0; part < kPack; ++part, ++v, counters += kLanes * kIndexMultiplier)
      ((runs[K][part] = std::get<K>(codecs).encode(moments[K][v], yardsticks[K][v],
                                                   noise(counters, K + 1))),
       ...);
    (CodecOf<K>::write_run(data.moments[K].codes, i, runs[K]), ...);
  }
}

template <size_t... K>
static void update_blocks(const Scalars& s, const Job& job, uint32_t step_seed, int64_t first,
                          int64_t last, std::index_sequence<K...> moments) {
  const Grid grid{job.rows, job.cols, kBlock};
  const uint32_t seed = (step_seed ^ uint32_t(job.key)) * kSeedMultiplier;
  grid.for_blocks(first, last, [&](const Block& at) {
    const uint32_t index = job.origin + uint32_t(at.row) * uint32_t(job.row_stride) + at.col;
    const uint32_t counter = seed + index * kIndexMultiplier;
    const Pointers data{job.data.weight + at.element, job.data.grad + at.element,
                        job.data.correction + at.element * Weight::kCorrectionBits / 8,
                        {{job.data.moments[K].codes + grid.code_offset<CodecOf<K>>(at),
                          job.data.moments[K].scales + at.index * CodecOf<K>::kScales}...}};
    if (at.count % kRun == 0) return update_block(s, data, at.count, counter, moments);

    Padded weight, grad, correction, codes[kMoments];
    const Pointers padded{weight.fill(data.weight, at.count), grad.fill(data.grad, at.count),
                          correction.fill(data.correction, at.count, Weight::kCorrectionBits),
                          {{codes[K].fill(data.moments[K].codes, at.count, CodecOf<K>::kBits),
                            data.moments[K].scales}...}};
    update_block(s, padded, whole_runs(at.count), counter, moments);
    weight.drain(data.weight);
    correction.drain(data.correction);
    (codes[K].drain(data.moments[K].codes), ...);
  });
}

// `starts` holds the number of blocks before each job, and then the total.
extern "C" void update(const Scalars* scalars, uint32_t step_seed, const Job* jobs,
                       const int64_t* starts, int64_t count, int threads) {
  share_blocks(starts[count], kBlock, threads, [&](int64_t first, int64_t last) {
    int64_t j = 0;
    while (starts[j + 1] <= first) ++j;
    for (; first < last; first = starts[++j])
      update_blocks(*scalars, jobs[j], step_seed, first - starts[j],
                    lesser(last, starts[j + 1]) - starts[j], std::make_index_sequence<kMoments>());
  });
}

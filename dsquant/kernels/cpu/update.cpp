// The fused update of many tensors. The build defines `Weight`, `Grad`, `Codecs`, `kBlock`, `RULE`,
// `kSettles` and `Copy`, the type of the weight's 16-bit copy or void.
//
// A block's new scales depend on all its new moments, so the work takes several loops. Between them
// a batch of blocks stays in the L1 cache, and memory is read and written once. Each loop is short
// enough for its constants to stay in registers, and for its turns to overlap.
#include "blocks.h"
#include "rules.h"

constexpr int kMoments = std::tuple_size_v<Codecs>, kBatch = 1024, kVectors = kBatch / kLanes;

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

// Consecutive blocks, each padded to whole vectors.
struct Batch {
  Floats moments[kMoments][kVectors], carries[kVectors];
  Ints codes[kMoments][kVectors];
  Codecs codecs;
  Pointers data;
  int blocks, starts[kMostBlocks + 1], counts[kMostBlocks];
  uint32_t counters[kMostBlocks];  // the noise's, for each block's first element

  INLINE Words counters_of(int b) const { return counters_from(counters[b]); }
};

INLINE void prefetch(const void* batch, size_t i, int bits) {
  constexpr size_t kAhead = 1024;  // elements
  const size_t offset = bits == 4 ? (kAhead + i) / 2 : (kAhead + i) * (bits / 8);
  if (bits) __builtin_prefetch(static_cast<const char*>(batch) + offset);
}

INLINE Elements read_inputs(const Scalars& s, const Pointers& data, size_t i) {
  Elements e = {};
  e.weight = Weight::read(data.weight, data.correction, i);
  e.grad = Grad::read(data.grad + i) * s.grad_sign;
  return e;
}

// The fast path does not handle zero, tiny and non-finite gradients. It needs an unsigned moment,
// whose range shows afterwards whether the batch had any and must be done again.
template <size_t... K>
constexpr bool has_fast_path(std::index_sequence<K...>) {
  return ((CodecOf<K>::kScales == 2) || ...);
}

// Updates the moments and chooses their scales, and writes only to `batch`. Returns false if the
// fast path (not `Careful`) does not fit.
template <bool Careful, size_t... K>
static bool advance(const Scalars& scalars, Batch& __restrict batch, std::index_sequence<K...>) {
  const Scalars s = scalars;  // local copies, so that stores cannot alias them
  const Pointers data = batch.data;
  size_t i = 0, v = 0;
  for (int b = 0; b < batch.blocks; ++b) {
    const std::tuple<typename CodecOf<K>::Decoder...> decoders{data.moments[K].scales +
                                                               b * CodecOf<K>::kScales...};
    if (!Careful && !(std::get<K>(decoders).is_ordinary() && ...)) return false;
    std::tuple<typename CodecOf<K>::template Range<Careful>...> ranges;
    const size_t end = batch.starts[b + 1];
    do {
      prefetch(data.weight, i, 8 * sizeof *data.weight);
      Elements e = read_inputs(s, data, i);
      ((e.moments[K] = std::get<K>(decoders).template decode<Careful>(data.moments[K].codes, i)),
       ...);
      RULE::advance<Careful>(s, e);
      if constexpr (Careful) {
        const Ints bad = magnitude_bits(e.grad) > to_bits(0x1p64f) - 1;  // its square is not finite
        e.carry = to_float(to_bits(e.carry) | (magnitude_bits(e.grad) >= kInfinity));
        ((e.moments[K] = to_float(to_bits(e.moments[K]) & ~bad)), ...);
      }
      batch.carries[v] = e.carry;
      ((batch.moments[K][v] = e.moments[K]), ...);
      (std::get<K>(ranges).observe(e.moments[K]), ...);
    } while (++v, (i += kLanes) < end);
    (std::get<K>(batch.codecs).add(b, std::get<K>(ranges)), ...);
  }
  const float tolerances[] = {s.first_tolerance, s.second_tolerance, s.third_tolerance};
  return (std::get<K>(batch.codecs).template choose_scales<Careful>(batch.blocks, tolerances[K]) &&
          ...);
}

// Unsigned codes need no error scale, and have a loop of their own in `write_moment`.
template <size_t K>
INLINE void encode_unless_unsigned(const Scalars& s, Elements& e,
                                   const typename CodecOf<K>::Encoder& encoder, Words counters,
                                   Ints& codes) {
  if constexpr (CodecOf<K>::kScales != 2) {
    const Words random = noise(counters, K + 1);
    codes = encoder.encode(e.moments[K], e.error_scales[K], random);
    if constexpr (kSettles && K == 0)
      settle(s, e, encoder.stored(e.moments[K], e.error_scales[K], random));
  }
}

// Writes the weights, and encodes the moments that need the rule's error scales.
template <size_t... K>
static void apply(const Scalars& scalars, Batch& __restrict batch, std::index_sequence<K...>) {
  const Scalars s = scalars;
  const Pointers data = batch.data;
  size_t i = 0, v = 0;
  for (int b = 0; b < batch.blocks; ++b) {
    const std::tuple encoders{std::get<K>(batch.codecs).encoder(b)...};
    Words counters = batch.counters_of(b);
    const size_t end = batch.starts[b + 1];
    do {
      prefetch(data.grad, i, 8 * sizeof *data.grad);
      Elements e = read_inputs(s, data, i);
      e.carry = batch.carries[v];
      ((e.moments[K] = batch.moments[K][v]), ...);
      RULE::apply(s, e);
      (encode_unless_unsigned<K>(s, e, std::get<K>(encoders), counters, batch.codes[K][v]), ...);
      prefetch(data.correction, i, Weight::kCorrectionBits);
      Weight::write(data.weight, data.correction, i, e.weight, noise(counters, 0));
      counters += kLanes * kIndexMultiplier;
    } while (++v, (i += kLanes) < end);
  }
}

template <size_t K>
static void write_moment(Batch& __restrict batch) {
  auto& codec = std::get<K>(batch.codecs);
  const auto target = batch.data.moments[K];
  for (size_t b = 0, v = 0; b < batch.blocks; ++b) {
    if constexpr (CodecOf<K>::kScales == 2) {
      const auto encoder = codec.encoder(b);
      const size_t first = v, end = batch.starts[b + 1] / unsigned(kLanes);
      Words counters = batch.counters_of(b);
      do {
        batch.codes[K][v] = encoder.encode(batch.moments[K][v], Floats{}, noise(counters, K + 1));
        counters += kLanes * kIndexMultiplier;
      } while (++v < end);
      codec.revise(b, batch.moments[K] + first, end - first, batch.counters[b], K + 1,
                   batch.codes[K] + first);
    }
    codec.write_scales(b, target.scales);
  }
  const int count = batch.starts[batch.blocks];
  for (int i = 0; i < count; i += 512 / CodecOf<K>::kBits)
    prefetch(target.codes, i, CodecOf<K>::kBits);
  write_codes<CodecOf<K>>(target.codes, batch.codes[K], count);
}

template <size_t... K>
INLINE void update_batch(const Scalars& s, Batch& batch, bool padded,
                         std::index_sequence<K...> moments) {
  const bool fast = has_fast_path(moments) && !padded;
  if (!fast || !advance<false>(s, batch, moments)) advance<true>(s, batch, moments);
  apply(s, batch, moments);
  (write_moment<K>(batch), ...);
}

// A batch's elements with zeros after each block, which change no scale.
template <int Bits>
struct Staged {
  alignas(64) uint8_t bytes[kBatch * Bits / 8 + 1];

  template <class T>
  INLINE T* fill(T* source, const Batch& batch) {
    std::memset(bytes, 0, batch.starts[batch.blocks] * Bits / 8);
    each_block(batch, [&](int ours, int theirs, int size) {
      std::memcpy(bytes + ours, reinterpret_cast<const uint8_t*>(source) + theirs, size);
    });
    return reinterpret_cast<T*>(bytes);
  }

  INLINE void drain(void* target, const Batch& batch) const {
    each_block(batch, [&](int ours, int theirs, int size) {
      std::memcpy(static_cast<uint8_t*>(target) + theirs, bytes + ours, size);
    });
  }

  template <class Copy>
  static INLINE void each_block(const Batch& batch, Copy copy) {
    for (int b = 0, offset = 0; Bits && b < batch.blocks; ++b) {
      const int size = (batch.counts[b] * Bits + 7) / 8;
      copy(batch.starts[b] * Bits / 8, offset, size);
      offset += size;
    }
  }
};

template <size_t... K>
static void update_padded(const Scalars& s, Batch& batch, std::index_sequence<K...> moments) {
  const Pointers data = batch.data;
  Staged<8 * sizeof *data.weight> weight;
  Staged<8 * sizeof *data.grad> grad;
  Staged<Weight::kCorrectionBits> correction;
  std::tuple<Staged<CodecOf<K>::kBits>...> codes;
  batch.data = {weight.fill(data.weight, batch),
                grad.fill(data.grad, batch),
                correction.fill(data.correction, batch),
                {{std::get<K>(codes).fill(data.moments[K].codes, batch), data.moments[K].scales}...}};
  update_batch(s, batch, true, moments);
  weight.drain(data.weight, batch);
  correction.drain(data.correction, batch);
  (std::get<K>(codes).drain(data.moments[K].codes, batch), ...);
}

// `weights` have just been written, and so are still in the first-level cache.
template <class Half, class Stored>
INLINE void write_copy(const Stored* weights, uint16_t* copy, int count) {
  if constexpr (!std::is_void_v<Half>) {
    static_assert(std::is_same_v<Stored, float>, "only a float32 weight has a 16-bit copy");
    int i = 0;
    for (; i + kLanes <= count; i += kLanes) {
      prefetch(copy, i, 16);
      Half::write_nearest(copy + i, load<Floats>(weights + i));
    }
    if (i < count) {
      Floats last = {};
      uint16_t rest[kLanes];
      std::memcpy(&last, weights + i, (count - i) * sizeof *weights);
      Half::write_nearest(rest, last);
      std::memcpy(copy + i, rest, (count - i) * sizeof *rest);
    }
  }
}

template <size_t... K>
static void update_blocks(const Scalars& s, const Job& job, uint16_t* copy, uint32_t step_seed,
                          int64_t first, int64_t last, std::index_sequence<K...> moments) {
  const Grid grid{job.rows, job.cols, kBlock};
  const uint32_t seed = (step_seed ^ uint32_t(job.key)) * kSeedMultiplier;
  Batch batch;
  batch.starts[0] = 0;
  for (Block at = grid.block_at(first); at.index < last;) {
    const Block from = at;
    const Pointers data{job.data.weight + at.element,
                        job.data.grad + at.element,
                        job.data.correction + at.element * Weight::kCorrectionBits / 8,
                        {{job.data.moments[K].codes + grid.code_offset<CodecOf<K>>(at),
                          job.data.moments[K].scales + at.index * CodecOf<K>::kScales}...}};
    int b = 0, size = 0;
    for (; at.index < last && b < kMostBlocks && size + at.count <= kBatch;
         at = grid.block_after(at)) {
      const uint32_t element = job.origin + uint32_t(at.row) * uint32_t(job.row_stride) + at.col;
      batch.counters[b] = seed + element * kIndexMultiplier;
      batch.counts[b] = at.count;
      batch.starts[++b] = size += (at.count + kLanes - 1) & -kLanes;
    }
    batch.blocks = b, batch.data = data;
    const int count = at.element - from.element;
    count == size ? update_batch(s, batch, false, moments) : update_padded(s, batch, moments);
    write_copy<Copy>(data.weight, copy + from.element, count);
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

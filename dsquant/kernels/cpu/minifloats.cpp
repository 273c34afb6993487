// MXFP4, NVFP4 and MXFP8. The build defines `Element`, `kBlock`, `Scaling` and `Call`.
#include "minifloats.h"

constexpr int kPiece = 1024;  // elements of a row at a time: whole blocks, rotations and runs

static INLINE float scale_of(int byte, const Call& call) {
  if (call.scaling == kNV) return E4M3::decode(all_lanes(byte))[0];
  return to_float(byte == 0xFF ? kNan : greater(byte << 23, 1 << 22));  // 2^-127 is subnormal
}

static INLINE int scale_byte(const float* block, float global_scale, const Call& call) {
  float size;
  if (call.scaling == kQUEST) {
    float squares[kBlock];
    for (int i = 0; i < kBlock; ++i) squares[i] = block[i] * block[i];
    const float mean = sum_halves<kBlock>(block) * (1.0f / kBlock);
    const float variance = sum_halves<kBlock>(squares) * (1.0f / kBlock) - mean * mean;
    size = __builtin_sqrtf(variance < 0 ? 0 : variance) * kQuestFactor;
  } else {
    Ints largest{};
    for (int i = 0; i < kBlock; i += kLanes)
      largest = greater(largest, magnitude_bits(load<Floats>(block + i)));
    size = to_float(largest_lane((Words)largest));
  }
  if ((to_bits(size) & kMagnitude) >= kInfinity) return call.nan_byte;
  if (call.scaling == kNV) return E4M3::encode(all_lanes(global_scale * size / Element::kLargest), 1)[0];
  if (call.scaling != kMX) return to_bits(size + kScaleFloor) >> 23;
  return size == 0 ? 127 : greater<int>((to_bits(size) >> 23) - call.headroom, call.least_byte);
}

// Calls visit(i, scaled values, their codes, what those decode to) along a block.
template <class Visit>
static INLINE void round_block(const float* block, int byte, float global_scale, const Call& call,
                               Visit visit) {
  const float scale = scale_of(byte, call);
  const float inverse = global_scale / scale, step = scale / global_scale;
  for (int i = 0; i < kBlock; i += kLanes) {
    const Floats scaled = scale > 0 ? load<Floats>(block + i) * inverse : Floats{};
    const Ints codes = Element::encode(scaled, call.ties_to_even);
    visit(i, scaled, codes, Element::decode(codes) * step);
  }
}

static int search(const float* block, int first, float global_scale, int64_t col, const Call& call) {
  const auto error = [&](int candidate) {
    float squares[kBlock];
    round_block(block, candidate, global_scale, call, [&](int i, Floats, Ints, Floats decoded) {
      const Floats difference = decoded - load<Floats>(block + i), square = difference * difference;
      store(squares + i, call.importance ? square * load<Floats>(call.importance + col + i) : square);
    });
    return sum_halves<kBlock>(squares);
  };
  int best = first;
  float least_error = error(first);
  for (int offset = -call.below; offset <= call.above; ++offset) {
    if (offset == 0) continue;
    const int candidate = lesser(greater<int64_t>(first + offset, call.least_byte), call.greatest_byte);
    const float its_error = error(candidate);
    const bool better = its_error < least_error;
    best = better ? candidate : best, least_error = better ? its_error : least_error;
  }
  return best;
}

// Calls work(first element, its column, count, global scale) for each piece of each row.
template <class Work>
static void share_pieces(const Call& call, Work work) {
  const int64_t per_row = (call.cols + kPiece - 1) / kPiece;
#pragma omp parallel for num_threads(call.threads) if (call.rows * call.cols > 1 << 14)
  for (int64_t piece = 0; piece < call.rows * per_row; ++piece) {
    const int64_t row = piece / per_row, col = piece % per_row * kPiece;
    const float global_scale = call.global_scale[row * call.global_scale_stride];
    work(row * call.cols + col, col, int(lesser<int64_t>(kPiece, call.cols - col)), global_scale);
  }
}

extern "C" void quantize(const Call* arguments) {
  share_pieces(*arguments, [&](int64_t first, int64_t col, int count, float global_scale) {
    const Call call = *arguments;  // a copy, which no store of a byte can alias
    float values[kPiece];
    uint8_t scales[kPiece / kBlock], codes[kPiece];
    read_floats(Dtype(call.dtype), call.values, first, count, values);
    rotate(values, count, call.rotation, call.rotation_size);
    for (int at = 0; at < count; at += kBlock) {
      const int byte = scale_byte(values + at, global_scale, call);
      scales[at / kBlock] =
          call.below || call.above ? search(values + at, byte, global_scale, col + at, call) : byte;
    }
    Ints wide[kPiece / kLanes];
    Floats magnitudes[kPiece / kLanes];
    for (int at = 0; at < count; at += kBlock)
      round_block(values + at, scales[at / kBlock], global_scale, call,
                  [&](int i, Floats scaled, Ints lanes, Floats decoded) {
        wide[(at + i) / kLanes] = lanes;
        magnitudes[(at + i) / kLanes] = to_float(magnitude_bits(scaled));
        if (call.decoded) write_floats(Dtype(call.dtype), call.decoded, first + at + i, decoded);
      });

    const auto pack = [&](auto store_run, auto lanes_at) {
      for (int i = 0; i < count; i += kRun) {
        Ints run[kPack];
        for (int v = 0; v < kPack; ++v)
          run[v] = i + v * kLanes < count ? lanes_at(i / kLanes + v) : Ints{};
        store_run(i, run);
      }
    };
    if (call.codes) {
      pack([&](int i, auto& run) { store_codes<Element::kBits, false>(codes, i, run); },
           [&](int v) { return wide[v]; });
      std::memcpy(call.codes + first * Element::kBits / 8, codes, count * Element::kBits / 8);
      std::memcpy(call.scales + first / kBlock, scales, count / kBlock);
    }
    if (call.unclipped) {
      pack([&](int i, auto& run) { store_codes<8, false>(codes, i, run); },
           [&](int v) { return (magnitudes[v] < Element::kLargest) & 1; });
      std::memcpy(call.unclipped + first, codes, count);
    }
  });
}

extern "C" void dequantize(const Call* arguments) {
  share_pieces(*arguments, [&](int64_t first, int64_t, int count, float global_scale) {
    const Call call = *arguments;
    const uint8_t* codes = call.codes + first * Element::kBits / 8;
    for (int at = 0; at < count; at += kBlock) {
      const float step = scale_of(call.scales[(first + at) / kBlock], call) / global_scale;
      for (int i = at; i < at + kBlock; i += kLanes) {
        const Floats values = Element::decode(load_codes<Element::kBits, false>(codes, i));
        write_floats(Dtype(call.dtype), call.decoded, first + i, values * step);
      }
    }
  });
}

// One row of the weight times `Tokens` rows of the inputs.
template <int Tokens>
static INLINE void multiply_row(const Call& call, const float* scale_table, int64_t row,
                                const float* inputs, float* product) {
  Floats totals[Tokens] = {};
  for (int64_t col = 0; col < call.cols; col += kBlock) {
    const int64_t first = row * call.cols + col;
    const uint8_t* codes = call.codes + first * Element::kBits / 8;
    const float scale = scale_table[call.scales[uint64_t(first) / kBlock]];
    Floats sums[Tokens];
#pragma GCC unroll 8
    for (int i = 0; i < kBlock; i += kLanes) {
      const Floats values = Element::decode(load_codes<Element::kBits, false>(codes, i));
      for (int token = 0; token < Tokens; ++token) {
        const Floats term = values * load<Floats>(inputs + token * call.cols + col + i);
        sums[token] = i ? sums[token] + term : term;
      }
    }
    for (int token = 0; token < Tokens; ++token) totals[token] += sums[token] * scale;
  }
  for (int token = 0; token < Tokens; ++token) {
    float lanes[kLanes];
    store(lanes, totals[token]);
    product[token * call.rows] =
        sum_halves<kLanes>(lanes) / call.global_scale[row * call.global_scale_stride];
  }
}

extern "C" void multiply(const Call* arguments, float* product, int64_t tokens) {
  const Call call = *arguments;
  float scale_table[256];
  for (int byte = 0; byte < 256; ++byte) scale_table[byte] = scale_of(byte, call);
#pragma omp parallel for num_threads(call.threads) if (call.rows * call.cols > 1 << 16)
  for (int64_t row = 0; row < call.rows; ++row)
    for (int64_t token = 0; token < tokens;) {
      const float* inputs = static_cast<const float*>(call.values) + token * call.cols;
      float* out = product + token * call.rows + row;
      if (tokens - token >= 4) multiply_row<4>(call, scale_table, row, inputs, out), token += 4;
      else multiply_row<1>(call, scale_table, row, inputs, out), token += 1;
    }
}

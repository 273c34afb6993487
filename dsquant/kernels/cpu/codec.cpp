// Quantize and dequantize for one codec. The build defines `Codec`.
#include "blocks.h"

extern "C" void quantize(const float* all_values, uint8_t* codes, float* scales, int64_t rows,
                         int64_t cols, int block, int threads) {
  const Grid grid{rows, cols, block};
  share_blocks(grid.blocks(), block, threads, [&](int64_t first, int64_t last) {
    grid.for_blocks(first, last, [&](const Block& at) {
      Padded padded_values, padded_codes;
      const float* values = padded_values.fill(all_values + at.element, at.count);
      uint8_t* target = codes + grid.code_offset<Codec>(at);
      uint8_t* packed = padded_codes.fill(target, at.count, Codec::kBits);
      // Adding zero turns a negative zero into zero.
      const auto read = [&](int i) { return load<Floats>(values + i) + 0.0f; };

      Codec codec;
      Codec::Range<true> range;
      for (int i = 0; i < at.count; i += kLanes) range.observe(read(i));
      range.reduce();
      codec.write_scales(range, scales + at.index * Codec::kScales, to_float(kInfinity));
      for (int i = 0; i < at.count; i += kRun) {
        Ints run[kPack];
        for (int v = 0; v < kPack; ++v)
          run[v] = codec.encode(read(i + v * kLanes), Floats{} + 1.0f, Words{} + kNearest);
        Codec::write_run(packed, i, run);
      }
      padded_codes.drain(target);
    });
  });
}

extern "C" void dequantize(float* all_values, const uint8_t* codes, const float* scales,
                           int64_t rows, int64_t cols, int block, int threads) {
  const Grid grid{rows, cols, block};
  share_blocks(grid.blocks(), block, threads, [&](int64_t first, int64_t last) {
    grid.for_blocks(first, last, [&](const Block& at) {
      Padded padded;
      const uint8_t* packed = padded.fill(codes + grid.code_offset<Codec>(at), at.count, Codec::kBits);
      float values[kLargestBlock];
      Codec codec;
      codec.read_scales(scales + at.index * Codec::kScales);
      for (int i = 0; i < at.count; i += kLanes) store(values + i, codec.decode(packed, i));
      std::memcpy(all_values + at.element, values, at.count * sizeof(float));
    });
  });
}

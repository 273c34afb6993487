// Quantize and dequantize for one codec. The build defines `Codec`.
#include "blocks.h"

extern "C" void quantize(const float* all_values, uint8_t* codes, float* scales, int64_t rows,
                         int64_t cols, int block, int threads) {
  const Grid grid{rows, cols, block};
  share_blocks(grid.blocks(), block, threads, [&](int64_t first, int64_t last) {
    Codec codec;
    grid.for_blocks(first, last, [&](const Block& at) {
      Padded padded_values, padded_codes;
      const float* floats = padded_values.fill(all_values + at.element, at.count);
      uint8_t* target = codes + grid.code_offset<Codec>(at);
      const int vectors = (at.count + kLanes - 1) / kLanes;
      Floats values[kLargestBlock / kLanes];
      Ints chosen[kLargestBlock / kLanes];

      Codec::Range<true> range;
      // Adding zero turns a negative zero into zero.
      for (int v = 0; v < vectors; ++v)
        range.observe(values[v] = load<Floats>(floats + v * kLanes) + 0.0f);
      codec.add(0, range);
      codec.choose_scales<true>(1, to_float(kInfinity));
      const Codec::Encoder encoder = codec.encoder(0);
      for (int v = 0; v < vectors; ++v)
        chosen[v] = encoder.encode(values[v], Floats{} + 1.0f, Words{} + kNearest);
      codec.revise(0, values, vectors, 0, 0, chosen);
      codec.write_scales(0, scales + at.index * Codec::kScales);
      write_codes<Codec>(padded_codes.fill(target, at.count, Codec::kBits), chosen, vectors * kLanes);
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
      const Codec::Decoder decoder(scales + at.index * Codec::kScales);
      for (int i = 0; i < at.count; i += kLanes) store(values + i, decoder.decode<true>(packed, i));
      std::memcpy(all_values + at.element, values, at.count * sizeof(float));
    });
  });
}

// Walking a tensor's blocks, and sharing blocks between threads.
#pragma once
#include "simd.h"

struct Block {
  int64_t index, row, col, element;
  int count;
};

struct Grid {
  int64_t rows, cols;
  int block;

  int64_t blocks_per_row() const { return (cols + block - 1) / block; }
  int64_t blocks() const { return rows * blocks_per_row(); }

  template <class Codec>
  INLINE int64_t code_offset(const Block& at) const {
    return at.row * ((cols * Codec::kBits + 7) / 8) + at.col * Codec::kBits / 8;
  }

  INLINE Block block_from(int64_t index, int64_t row, int64_t col) const {
    return {index, row, col, row * cols + col, int(lesser<int64_t>(block, cols - col))};
  }

  INLINE Block block_at(int64_t index) const {
    return block_from(index, index / blocks_per_row(), index % blocks_per_row() * block);
  }

  INLINE Block block_after(const Block& at) const {
    const bool wraps = at.col + block >= cols;
    return block_from(at.index + 1, at.row + wraps, wraps ? 0 : at.col + block);
  }

  template <class Visit>
  INLINE void for_blocks(int64_t first, int64_t last, Visit visit) const {
    for (Block at = block_at(first); at.index < last; at = block_after(at)) visit(at);
  }
};

INLINE int whole_runs(int count) { return (count + kRun - 1) / kRun * kRun; }

// A zero-padded copy of a block that ends inside a run of vectors. Zeros change no scale.
struct Padded {
  alignas(64) uint8_t bytes[kLargestBlock * sizeof(float)];
  int used;

  template <class T>
  INLINE T* fill(T* source, int count, int bits = 8 * sizeof(T)) {
    used = (count * bits + 7) / 8;
    if (used) std::memcpy(bytes, source, used);
    std::memset(bytes + used, 0, whole_runs(count) * bits / 8 - used);
    return reinterpret_cast<T*>(bytes);
  }

  INLINE void drain(void* target) const {
    if (used) std::memcpy(target, bytes, used);
  }
};

// Hands out spans of blocks. No result depends on which thread takes which.
template <class Work>
void share_blocks(int64_t blocks, int block, int threads, Work work) {
  constexpr int64_t kFewestElements = 1 << 14, kSpansPerThread = 16;
  const int64_t span = greater(kFewestElements / block, blocks / (threads * kSpansPerThread));
#pragma omp parallel for num_threads(threads) schedule(dynamic) if (blocks > span)
  for (int64_t first = 0; first < blocks; first += span) work(first, lesser(first + span, blocks));
}

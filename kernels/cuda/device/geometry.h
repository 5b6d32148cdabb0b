// How threads are laid over tensors. Plain data, which the host fills and kernels read.
#pragma once

#include <cstdint>

namespace sluice::cuda {

// Every kernel runs in one-dimensional blocks of this many threads.
inline constexpr int kBlockThreads = 256;
inline constexpr int kWarpThreads = 32;

// The floats in a 128-bit access.
inline constexpr int kWideLanes = 4;

// In a list of kernels: one that is compiled for single elements and for 128-bit accesses.
#define SLUICE_BOTH_WIDTHS(X, Arguments) X(Arguments, 1) X(Arguments, kWideLanes)

// The elements that a thread takes at once from rows of this length.
constexpr int LanesFor(int64_t row_length) { return row_length % kWideLanes == 0 ? kWideLanes : 1; }

// Blocks over a matrix. Each takes a tile of `across` columns and a chunk of the rows, which its threads
// visit `down` at a time. Both counts are powers of two, with the product kBlockThreads.
struct Tiling {
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t tiles = 0;
  int64_t chunks = 0;
  int64_t chunk_rows = 0;
  int across = 0;
  int down = 0;
  // Whether neighbouring threads take neighbouring rows, because those are neighbours in memory.
  bool column_major = false;

  constexpr int64_t blocks() const { return tiles * chunks; }
};

// Teams of neighbouring threads, each of which works along one row at a time. They fill whole blocks.
struct Teams {
  int64_t rows = 0;
  int64_t count = 0;
  int threads = 1;  // In each: a power of two, at most kBlockThreads.

  constexpr int64_t blocks() const { return count * threads / kBlockThreads; }
};

// Turns a row-major index over `sizes` into an offset.
struct IndexMap {
  static constexpr int kMaxLoops = 8;

  int loops = 0;
  int64_t sizes[kMaxLoops] = {};
  int64_t strides[kMaxLoops] = {};
};

}  // namespace sluice::cuda

// How threads are laid over tensors. Plain data, which the host fills and kernels read.
#pragma once

#include <bit>
#include <cstdint>
#include <type_traits>

namespace sluice::cuda {

// Every kernel runs in one-dimensional blocks of this many threads.
inline constexpr int kBlockThreads = 256;
inline constexpr int kWarpThreads = 32;

// A thread moves a pack of neighbouring elements, its lanes, with one instruction. A wide pack has 128 bits.
inline constexpr int kWideBytes = 16;
template <typename T>
inline constexpr int kWideElements = kWideBytes / sizeof(T);
inline constexpr int kWideLanes = kWideElements<float>;
inline constexpr int kWideHalves = kWideElements<uint16_t>;

// Kernels count packs in 32 bits, and single elements in 64. The limit leaves room for idle threads.
template <int kLanes>
using Index = std::conditional_t<kLanes == 1, uint64_t, uint32_t>;
inline constexpr int64_t kMostPacks = (int64_t{1} << 32) - (int64_t{1} << 20);

// In a list of kernels: one that is compiled for single elements and for four; or also for eight, in which
// case four are f32 and eight are 16-bit floats.
#define SLUICE_BOTH_WIDTHS(X, Arguments) X(Arguments, 1) X(Arguments, kWideLanes)
#define SLUICE_FLOAT_WIDTHS(X, Arguments) SLUICE_BOTH_WIDTHS(X, Arguments) X(Arguments, kWideHalves)

// A GPU has no instruction to divide integers. For any 32-bit n, the quotient is
// (n * multiplier / 2^32 + n) / 2^shift.
struct Divisor {
  uint64_t value = 1;
  uint32_t multiplier = 0;
  uint32_t shift = 0;
};

// A size of 0, by which no thread divides, counts as 1.
constexpr Divisor DivisorOf(int64_t size) {
  const uint64_t value = size > 0 ? size : 1;
  if (value > UINT32_MAX) return {value, 0, 32};
  const auto shift = static_cast<uint32_t>(std::bit_width(value - 1));
  return {value, static_cast<uint32_t>((((uint64_t{1} << shift) - value) << 32) / value + 1), shift};
}

// Of images that lie as [samples, height, width, depth]. The depth is in packs.
struct ImageSizes {
  Divisor height;
  Divisor width;
  Divisor depth;
};

// Blocks over a matrix of packs. Each takes a tile of `across` columns and a chunk of the rows, which its
// threads visit `down` at a time. Both counts are powers of two, with the product kBlockThreads.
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

// The packs in a cache line, or for single elements a warp's worth. Tiles no wider than that give a short
// matrix many blocks, and a tall one few partial results.
constexpr int LineColumns(int lanes) { return lanes == 1 ? kWarpThreads : 128 / kWideBytes; }

// The most blocks among which a sum is shared: two for each of an H100's multiprocessors. With several loads
// in flight in each thread that keeps memory busy, and it leaves few partial results.
inline constexpr int kSummingBlocks = 2 * 132;

// Where the blocks of a tile's chunks meet, so that the last to end can combine their results.
struct Meeting {
  void* partials = nullptr;     // Each block's result for each of its columns.
  unsigned* arrived = nullptr;  // A count for each tile, which is 0 between launches.
};

// Only a grid with fewer tiles than that has several chunks.
inline constexpr int64_t kArrivalBytes = kSummingBlocks * sizeof(unsigned);

// Teams of neighbouring threads, each of which works along one row at a time. They fill whole blocks.
struct Teams {
  // A team is as small as it can be with this many packs for each thread.
  static constexpr int kPacks = 4;

  int64_t rows = 0;
  int64_t count = 0;
  int threads = 1;  // In each: a power of two, at most kBlockThreads.

  constexpr int64_t blocks() const { return count * threads / kBlockThreads; }
};

// The most sums down its columns that a chain may have.
inline constexpr int kMostColumnSums = 6;

// What a chain knows of a batch norm's channels. With d = x - center, each scale and the shift after it give
// d * scale + shift: the norm's result, xhat, and what x adds to its gradient.
enum ChannelVector : uint8_t {
  kCenter,
  kResultScale,
  kResultShift,
  kNormalScale,
  kNormalShift,
  kGradientScale,
  kGradientShift,
  kIncomingScale,  // Of dz in that gradient.
  kChannelVectors
};

// Turns a row-major index over `sizes` into an offset.
struct IndexMap {
  static constexpr int kMaxLoops = 8;

  int loops = 0;
  Divisor sizes[kMaxLoops] = {};
  int64_t strides[kMaxLoops] = {};
};

}  // namespace sluice::cuda

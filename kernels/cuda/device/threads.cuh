// A thread's place in its grid, and its accesses to memory.
#pragma once

#include "core/base/half.h"
#include "kernels/cuda/device/geometry.h"
#include "kernels/shared/unroll.h"

namespace sluice::cuda {

constexpr int AlignmentFor(int bytes) { return bytes % kWideBytes == 0 ? kWideBytes : bytes & -bytes; }

// Its alignment lets the compiler move it with one instruction for each 128 bits.
template <typename T, int kLanes>
struct alignas(AlignmentFor(sizeof(T) * kLanes)) Pack {
  T lane[kLanes];
};

// Narrow lanes travel as words, or the compiler would give each a register of its own.
template <typename T, int kLanes>
using Packed = std::conditional_t<sizeof(T) < 4 && sizeof(T) * kLanes >= 4,
                                  Pack<uint32_t, (sizeof(T) * kLanes + 3) / 4>, Pack<T, kLanes>>;

// A tensor of T as an array of packs. A const void* gives a const array.
template <typename T, int kLanes>
__device__ __forceinline__ const Packed<T, kLanes>* PacksOf(const void* tensor) {
  return static_cast<const Packed<T, kLanes>*>(tensor);
}
template <typename T, int kLanes>
__device__ __forceinline__ Packed<T, kLanes>* PacksOf(void* tensor) {
  return static_cast<Packed<T, kLanes>*>(tensor);
}

// As a copy: the compiler would read through a reference lane by lane.
template <typename T, int kLanes>
__device__ __forceinline__ Packed<T, kLanes> Load(const void* tensor, uint64_t pack) {
  return PacksOf<T, kLanes>(tensor)[pack];
}

// For grids with a thread for every pack.
template <int kLanes>
__device__ __forceinline__ Index<kLanes> OwnPack() {
  return Index<kLanes>{blockIdx.x} * kBlockThreads + threadIdx.x;
}

template <int kLanes>
__device__ __forceinline__ int64_t FirstElement() {
  return static_cast<int64_t>(OwnPack<1>()) * kLanes;
}

__device__ __forceinline__ int Log2(int power_of_two) { return __popc(power_of_two - 1); }

template <typename I>
struct Division {
  I quotient;
  I remainder;
};

__device__ __forceinline__ Division<uint32_t> Divide(uint32_t n, const Divisor& by) {
  const auto quotient = static_cast<uint32_t>(((uint64_t{n} * by.multiplier >> 32) + n) >> by.shift);
  return {quotient, n - quotient * static_cast<uint32_t>(by.value)};
}
__device__ __forceinline__ Division<uint64_t> Divide(uint64_t n, const Divisor& by) {
  const uint64_t quotient = n <= UINT32_MAX ? Divide(static_cast<uint32_t>(n), by).quotient : n / by.value;
  return {quotient, n - quotient * by.value};
}

template <typename I>
__device__ __forceinline__ I OffsetOf(const IndexMap& map, I index) {
  I offset = 0;
#pragma unroll 1
  for (int loop = map.loops - 1; loop > 0; --loop) {
    const auto [outer, position] = Divide(index, map.sizes[loop]);
    offset += position * static_cast<I>(map.strides[loop]);
    index = outer;
  }
  return offset + index * static_cast<I>(map.strides[0]);
}

template <typename I>
struct Pixel {
  I sample;
  I row;
  I column;
  I channel;
};

template <typename I>
__device__ __forceinline__ Pixel<I> PixelAt(I pack, const ImageSizes& sizes) {
  const auto [pixel, channel] = Divide(pack, sizes.depth);
  const auto [line, column] = Divide(pixel, sizes.width);
  const auto [sample, row] = Divide(line, sizes.height);
  return {sample, row, column, channel};
}

// Calls use(i, load(i)) for i = first, first + step and so on, before `end`. It asks for several loads before
// it uses one: the compiler would not, for fear that a store changes what a later load reads.
template <typename I, typename Load, typename Use>
__device__ __forceinline__ void Sweep(I first, I end, I step, Load load, Use use) {
  constexpr int kInFlight = 4;
#pragma unroll 1
  for (; first < end; first += kInFlight * step) {
    decltype(load(first)) loaded[kInFlight] = {};
    SLUICE_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * step < end) loaded[i] = load(first + i * step);
    }
    SLUICE_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * step < end) use(first + i * step, loaded[i]);
    }
  }
}

// A thread takes the rows first_row, first_row + tiling.down and so on, before end_row.
template <typename I>
struct TilePlace {
  I tile;
  I chunk;
  int across;  // Its column within the tile.
  I column;
  I first_row;
  I end_row;  // Threads past the last column have no rows, but must still reach every barrier.
};

template <int kLanes>
__device__ __forceinline__ TilePlace<Index<kLanes>> PlaceIn(const Tiling& tiling) {
  using I = Index<kLanes>;
  const int thread = static_cast<int>(threadIdx.x);
  const int across = tiling.column_major ? thread >> Log2(tiling.down) : thread & (tiling.across - 1);
  const int down = tiling.column_major ? thread & (tiling.down - 1) : thread >> Log2(tiling.across);
  const I tile = blockIdx.x % static_cast<unsigned>(tiling.tiles);
  const I chunk = blockIdx.x / static_cast<unsigned>(tiling.tiles);
  const I column = tile * tiling.across + across;
  const I first_row = chunk * static_cast<I>(tiling.chunk_rows);
  const I end_row = chunk + 1 < static_cast<I>(tiling.chunks) ? first_row + tiling.chunk_rows : tiling.rows;
  return {
      tile, chunk, across, column, first_row + down, column < static_cast<I>(tiling.columns) ? end_row : 0};
}

}  // namespace sluice::cuda

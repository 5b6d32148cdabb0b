// A thread's place in its grid, and its accesses to memory.
#pragma once

#include "kernels/cuda/device/geometry.h"

namespace sluice::cuda {

// Its alignment lets the compiler move it with one instruction.
template <typename T, int kLanes>
struct alignas(sizeof(T) * kLanes) Pack {
  T lane[kLanes];
};

template <int kLanes, typename T>
__device__ __forceinline__ Pack<T, kLanes> Load(const T* address) {
  return *reinterpret_cast<const Pack<T, kLanes>*>(address);
}

template <int kLanes, typename T>
__device__ __forceinline__ void Store(T* address, Pack<T, kLanes> pack) {
  *reinterpret_cast<Pack<T, kLanes>*>(address) = pack;
}

// For grids with a thread for every kLanes elements.
template <int kLanes>
__device__ __forceinline__ int64_t FirstElement() {
  return (int64_t{blockIdx.x} * kBlockThreads + threadIdx.x) * kLanes;
}

__device__ __forceinline__ int64_t OffsetOf(const IndexMap& map, int64_t index) {
  int64_t offset = 0;
  for (int loop = map.loops - 1; loop > 0; --loop) {
    offset += index % map.sizes[loop] * map.strides[loop];
    index /= map.sizes[loop];
  }
  return offset + index * map.strides[0];
}

struct Pixel {
  int64_t sample;
  int64_t row;
  int64_t column;
  int64_t channel;
};

__device__ __forceinline__ Pixel PixelAt(int64_t index, int64_t height, int64_t width, int64_t channels) {
  const int64_t pixel = index / channels;
  const int64_t line = pixel / width;
  return {line / height, line % height, pixel % width, index % channels};
}

// A thread takes the rows first_row, first_row + tiling.down and so on, before end_row.
struct TilePlace {
  int64_t column;
  int64_t chunk;
  int64_t first_row;
  int64_t end_row;
  bool inside;  // Threads past the last column have no rows, but must still reach every barrier.
  bool leads;   // One thread for each column and chunk.
};

__device__ __forceinline__ TilePlace PlaceIn(const Tiling& tiling) {
  const int thread = static_cast<int>(threadIdx.x);
  const int across = tiling.column_major ? thread / tiling.down : thread % tiling.across;
  const int down = tiling.column_major ? thread % tiling.down : thread / tiling.across;
  const int64_t chunk = blockIdx.x / tiling.tiles;
  const int64_t column = blockIdx.x % tiling.tiles * tiling.across + across;
  const bool inside = column < tiling.columns;
  const int64_t chunk_end = (chunk + 1) * tiling.chunk_rows;
  const int64_t end_row = chunk_end < tiling.rows ? chunk_end : tiling.rows;
  return {column, chunk, chunk * tiling.chunk_rows + down, inside ? end_row : 0, inside, inside && down == 0};
}

}  // namespace sluice::cuda

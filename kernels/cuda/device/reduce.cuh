// Reductions in a fixed order, with no atomics, so that every run gives the same bits.
#pragma once

#include <limits>

#include "kernels/cuda/device/kernels.h"
#include "kernels/cuda/device/threads.cuh"

namespace sluice::cuda {

template <typename T>
__device__ __forceinline__ T Identity(Sum<T> /*combiner*/) {
  return 0;
}
template <typename T>
__device__ __forceinline__ T Identity(Max<T> /*combiner*/) {
  using Limits = std::numeric_limits<T>;
  return Limits::has_infinity ? -Limits::infinity() : Limits::lowest();
}

template <typename T>
__device__ __forceinline__ T Combine(Sum<T> /*combiner*/, T a, T b) {
  return a + b;
}
template <typename T>
__device__ __forceinline__ T Combine(Max<T> /*combiner*/, T a, T b) {
  return a > b || a != a ? a : b;  // NOLINT(misc-redundant-expression): true of a NaN.
}

// Combines the values of the threads that share a column. Every thread of the block calls it, and the one
// that leads gets the result.
template <typename Combiner, typename T>
__device__ __forceinline__ T CombineColumn(const Tiling& tiling, T value) {
  // Those threads are `step` apart, within a run of `span`.
  const int step = tiling.column_major ? 1 : tiling.across;
  const int span = step * tiling.down;
  for (int distance = step; distance < span && distance < kWarpThreads; distance *= 2) {
    value = Combine(Combiner{}, value, __shfl_xor_sync(0xFFFFFFFFU, value, distance));
  }
  const int warp_step = step > kWarpThreads ? step : kWarpThreads;
  if (warp_step >= span) return value;

  __shared__ T values[kBlockThreads];
  const int thread = static_cast<int>(threadIdx.x);
  values[thread] = value;
  __syncthreads();
  if (thread % span < step) {
    for (int distance = warp_step; distance < span; distance += warp_step) {
      value = Combine(Combiner{}, value, values[thread + distance]);
    }
  }
  __syncthreads();  // The next call writes `values` again.
  return value;
}

template <int kLanes, typename Combiner>
__device__ __forceinline__ void Run(const Reduce<Combiner>& args) {
  const Tiling& tiling = args.tiling;
  const TilePlace place = PlaceIn(tiling);
  const int64_t base = OffsetOf(args.column_offset, place.column);
  auto value = Identity(Combiner{});
  for (int64_t row = place.first_row; row < place.end_row; row += tiling.down) {
    value = Combine(Combiner{}, value, args.input[base + OffsetOf(args.row_offset, row)]);
  }
  value = CombineColumn<Combiner>(tiling, value);
  if (place.leads) args.output[place.chunk * tiling.columns + place.column] = value;
}

}  // namespace sluice::cuda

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

// Combines the values of threads that are `step` apart within a run of `span`, and gives each the result.
// Every thread of the block calls it.
template <typename Combiner, typename T>
__device__ __forceinline__ T CombineThreads(int step, int span, T value) {
  for (int distance = step; distance < span && distance < kWarpThreads; distance *= 2) {
    value = Combine(Combiner{}, value, __shfl_xor_sync(0xFFFFFFFFU, value, distance));
  }
  const int warp_step = step > kWarpThreads ? step : kWarpThreads;
  if (warp_step >= span) return value;

  __shared__ T values[kBlockThreads];
  const int thread = static_cast<int>(threadIdx.x);
  values[thread] = value;
  __syncthreads();
  const int first = (thread & -span) + (thread & (warp_step - 1));
  value = values[first];
  for (int distance = warp_step; distance < span; distance += warp_step) {
    value = Combine(Combiner{}, value, values[first + distance]);
  }
  __syncthreads();  // The next call writes `values` again.
  return value;
}

// Over the threads that share a column.
template <typename Combiner, typename T>
__device__ __forceinline__ T CombineColumn(const Tiling& tiling, T value) {
  const int step = tiling.column_major ? 1 : tiling.across;
  return CombineThreads<Combiner>(step, step * tiling.down, value);
}

__device__ __forceinline__ int64_t TeamOf(const Teams& teams) {
  return int64_t{blockIdx.x} * (kBlockThreads / teams.threads) + threadIdx.x / teams.threads;
}
__device__ __forceinline__ int MemberOf(const Teams& teams) {
  return static_cast<int>(threadIdx.x) & (teams.threads - 1);
}

template <typename Combiner, typename T>
__device__ __forceinline__ T CombineTeam(const Teams& teams, T value) {
  return CombineThreads<Combiner>(1, teams.threads, value);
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

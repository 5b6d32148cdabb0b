// Reductions in a fixed order, so that every run gives the same bits.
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

// Threads that are `step` apart within a run of `span`. Both are powers of two.
struct Comb {
  int step;
  int span;

  // How far apart those of different warps are.
  __device__ __forceinline__ int warp_step() const { return step > kWarpThreads ? step : kWarpThreads; }
};

// Leaves each thread's values combined with those of the rest of its comb in its warp.
template <typename Combiner, typename T, int kCount>
__device__ __forceinline__ void CombineInWarp(Comb comb, Pack<T, kCount>& values) {
#pragma unroll 1
  for (int distance = comb.step; distance < comb.span && distance < kWarpThreads; distance *= 2) {
    SLUICE_UNROLL
    for (T& value : values.lane) value = Combine(Combiner{}, value, __shfl_xor_sync(~0U, value, distance));
  }
}

// A block's values, for other warps to read. The padding puts a thread's values in different banks.
template <typename T, int kCount>
struct Board {
  T values[kCount][kBlockThreads + 1];

  // Every thread of the block calls it.
  __device__ __forceinline__ static const Board& Post(const Pack<T, kCount>& own) {
    __shared__ Board board;
    __syncthreads();  // Some may still be reading the last.
    for (int i = 0; i < kCount; ++i) board.values[i][threadIdx.x] = own.lane[i];
    __syncthreads();
    return board;
  }

  // Over the warps of the comb that has the thread `first` in its first.
  template <typename Combiner>
  __device__ __forceinline__ T Total(Comb comb, int first, int i) const {
    T total = values[i][first];
#pragma unroll 1
    for (int distance = comb.warp_step(); distance < comb.span; distance += comb.warp_step())
      total = Combine(Combiner{}, total, values[i][first + distance]);
    return total;
  }
};

// Gives each thread the combined values of its comb. Every thread of the block calls it.
template <typename Combiner, typename T, int kCount>
__device__ __forceinline__ Pack<T, kCount> CombineThreads(Comb comb, Pack<T, kCount> values) {
  CombineInWarp<Combiner>(comb, values);
  if (comb.warp_step() >= comb.span) return values;
  const auto& board = Board<T, kCount>::Post(values);
  const int thread = static_cast<int>(threadIdx.x);
  const int first = (thread & -comb.span) + (thread & (comb.warp_step() - 1));
  SLUICE_UNROLL
  for (int i = 0; i < kCount; ++i) values.lane[i] = board.template Total<Combiner>(comb, first, i);
  return values;
}

__device__ __forceinline__ int64_t TeamOf(const Teams& teams) {
  return FirstElement<1>() >> Log2(teams.threads);
}
__device__ __forceinline__ int MemberOf(const Teams& teams) {
  return static_cast<int>(threadIdx.x) & (teams.threads - 1);
}

template <typename Combiner, typename T>
__device__ __forceinline__ T CombineTeam(const Teams& teams, T value) {
  return CombineThreads<Combiner>({1, teams.threads}, Pack<T, 1>{{value}}).lane[0];
}

// Whether this block is the last of `blocks` to get here. If so, it sees all that the others wrote before.
__device__ __forceinline__ bool ArrivesLast(unsigned* arrived, unsigned blocks) {
  __shared__ bool last;
  __threadfence();
  __syncthreads();
  if (threadIdx.x == 0) {
    last = atomicInc(arrived, blocks - 1) == blocks - 1;  // Which leaves it 0.
    __threadfence();
  }
  __syncthreads();
  return last;
}

// Calls finish(k, total) for each column of partials[rows,width]. The width is a power of two.
template <typename Combiner, typename T, typename Finish>
__device__ __forceinline__ void CombineRows(const T* partials, int rows, int width, Finish finish) {
  const int across = width < kBlockThreads ? width : kBlockThreads;
  const int thread = static_cast<int>(threadIdx.x);
  for (int k = thread & (across - 1); k < width; k += across) {
    Pack<T, 1> total{{Identity(Combiner{})}};
#pragma unroll 16
    for (int row = thread >> Log2(across); row < rows; row += kBlockThreads >> Log2(across))
      total.lane[0] = Combine(Combiner{}, total.lane[0], __ldcg(&partials[row * width + k]));
    total = CombineThreads<Combiner>({across, kBlockThreads}, total);
    if (thread < across) finish(k, total.lane[0]);
  }
}

// Combines the values of all the grid's threads that share a column, and calls finish(column, i, total) once
// for each. Whichever of a tile's blocks ends last goes over the chunks in their order, so one launch is
// enough, and timing does not change the result. Every thread of the grid calls it.
template <typename Combiner, typename I, typename T, int kCount, typename Finish>
__device__ __forceinline__ void CombineColumns(const Tiling& tiling, const TilePlace<I>& place,
                                               const Meeting& meeting, Pack<T, kCount> values,
                                               Finish finish) {
  const auto finish_inside = [&](int k, T total) {
    const I column = place.tile * tiling.across + k / kCount;
    if (column < static_cast<I>(tiling.columns)) finish(column, k % kCount, total);
  };
  const Comb comb = tiling.column_major ? Comb{1, tiling.down} : Comb{tiling.across, kBlockThreads};
  CombineInWarp<Combiner>(comb, values);
  const auto& board = Board<T, kCount>::Post(values);
  const int width = tiling.across * kCount;
  const auto chunks = static_cast<int>(tiling.chunks);
  T* const partials = chunks > 1 ? static_cast<T*>(meeting.partials) + place.tile * chunks * width : nullptr;
  for (int k = static_cast<int>(threadIdx.x); k < width; k += kBlockThreads) {
    const int first = k / kCount * (tiling.column_major ? tiling.down : 1);
    const T total = board.template Total<Combiner>(comb, first, k % kCount);
    if (chunks > 1) {
      partials[place.chunk * width + k] = total;
    } else {
      finish_inside(k, total);
    }
  }
  if (chunks > 1 && ArrivesLast(meeting.arrived + place.tile, chunks))
    CombineRows<Combiner>(partials, chunks, width, finish_inside);
}

// A pack's lanes are columns of their own, unless the tiling is column-major.
template <int kLanes, typename Combiner>
__device__ __forceinline__ void Run(const Reduce<Combiner>& args) {
  using I = Index<kLanes>;
  using Value = typename Combiner::Value;
  const Tiling& tiling = args.tiling;
  const auto place = PlaceIn<kLanes>(tiling);
  const I base = OffsetOf(args.column_offset, place.column);
  Pack<Value, kLanes> values;
  for (Value& value : values.lane) value = Identity(Combiner{});
  Sweep<I>(
      place.first_row, place.end_row, tiling.down,
      [&](I row) { return Load<Value, kLanes>(args.input, base + OffsetOf(args.row_offset, row)); },
      [&](I /*row*/, const Pack<Value, kLanes>& terms) {
        for (int i = 0; i < kLanes; ++i) values.lane[i] = Combine(Combiner{}, values.lane[i], terms.lane[i]);
      });
  if (kLanes > 1 && tiling.column_major) {
    Pack<Value, 1> own{{values.lane[0]}};
    for (int i = 1; i < kLanes; ++i) own.lane[0] = Combine(Combiner{}, own.lane[0], values.lane[i]);
    CombineColumns<Combiner>(tiling, place, args.meeting, own,
                             [&](I column, int /*lane*/, Value total) { args.output[column] = total; });
    return;
  }
  CombineColumns<Combiner>(tiling, place, args.meeting, values, [&](I column, int lane, Value total) {
    args.output[uint64_t{column} * kLanes + lane] = total;
  });
}

}  // namespace sluice::cuda

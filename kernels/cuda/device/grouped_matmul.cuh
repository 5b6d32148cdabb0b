// Grouped matrix products. A block walks along its tile's rows of a and columns of b, a slab at a time,
// through shared memory. Each thread keeps a small square of sums in registers.
#pragma once

#include "kernels/cuda/device/products.h"
#include "kernels/cuda/device/threads.cuh"

namespace sluice::cuda {

inline constexpr int kSlabDepth = 16;
inline constexpr int kSquaresAcross = kProductTile / kWideLanes;
static_assert(kSquaresAcross * kSquaresAcross == kBlockThreads);
inline constexpr int kSlabShare = kSlabDepth * kProductTile / kBlockThreads;

// The padding spreads writes along the depth over the banks, and keeps 128-bit reads aligned.
using Slab = Pack<float, kWideLanes>[kSlabDepth][kSquaresAcross + 1];

// One thread's share of the slabs of an operand, whose rows (of a) or columns (of b) are called lines here.
template <typename T>
struct SlabReader {
  const T* data;
  int64_t lines;
  int64_t depth;
  int64_t first_line;
  bool along_lines;  // Whether a line is a run in memory.

  // Neighbouring threads take neighbours in memory.
  __device__ __forceinline__ int LineOf(int piece) const {
    const int element = piece * kBlockThreads + static_cast<int>(threadIdx.x);
    return along_lines ? element / kSlabDepth : element % kProductTile;
  }
  __device__ __forceinline__ int DepthOf(int piece) const {
    const int element = piece * kBlockThreads + static_cast<int>(threadIdx.x);
    return along_lines ? element % kSlabDepth : element / kProductTile;
  }

  // Zeros outside the matrix.
  __device__ __forceinline__ Pack<float, kSlabShare> Fetch(int64_t begin) const {
    Pack<float, kSlabShare> share;
    for (int piece = 0; piece < kSlabShare; ++piece) {
      const int64_t line = first_line + LineOf(piece);
      const int64_t k = begin + DepthOf(piece);
      const bool inside = line < lines && k < depth;
      share.lane[piece] = inside ? Widen(data[along_lines ? line * depth + k : k * lines + line]) : 0.0F;
    }
    return share;
  }

  __device__ __forceinline__ void Put(const Pack<float, kSlabShare>& share, Slab& slab) const {
    for (int piece = 0; piece < kSlabShare; ++piece)
      slab[DepthOf(piece)][LineOf(piece) / kWideLanes].lane[LineOf(piece) % kWideLanes] = share.lane[piece];
  }
};

template <typename T>
__device__ __forceinline__ int MemberOfBlock(const GroupedProducts<T>& group) {
  int found = 0;
  for (int step = kMembersPerLaunch / 2; step > 0; step /= 2) {
    if (found + step < group.count && group.members[found + step].first_block <= blockIdx.x) found += step;
  }
  return found;
}

template <int kLanes, typename T>
__device__ __forceinline__ void Run(const GroupedProducts<T>& group) {
  __shared__ Slab a_slab;
  __shared__ Slab b_slab;
  const auto& member = group.members[MemberOfBlock(group)];
  const int64_t tiles_across = (member.columns + kProductTile - 1) / kProductTile;
  const int64_t tile = blockIdx.x - member.first_block;
  const SlabReader<T> a{member.a, member.rows, member.depth, tile / tiles_across * kProductTile,
                        !group.a_by_columns};
  const SlabReader<T> b{member.b, member.columns, member.depth, tile % tiles_across * kProductTile,
                        group.b_by_columns};
  const int down = static_cast<int>(threadIdx.x) / kSquaresAcross;
  const int across = static_cast<int>(threadIdx.x) % kSquaresAcross;

  float sums[kWideLanes][kWideLanes] = {};
  Pack<float, kSlabShare> a_share = a.Fetch(0);
  Pack<float, kSlabShare> b_share = b.Fetch(0);
  for (int64_t begin = 0; begin < member.depth; begin += kSlabDepth) {
    a.Put(a_share, a_slab);
    b.Put(b_share, b_slab);
    __syncthreads();
    // The next slab is on its way while this one is multiplied.
    a_share = a.Fetch(begin + kSlabDepth);
    b_share = b.Fetch(begin + kSlabDepth);
    for (int k = 0; k < kSlabDepth; ++k) {
      const Pack<float, kWideLanes> left = a_slab[k][down];
      const Pack<float, kWideLanes> right = b_slab[k][across];
      for (int i = 0; i < kWideLanes; ++i) {
        for (int j = 0; j < kWideLanes; ++j) sums[i][j] += left.lane[i] * right.lane[j];
      }
    }
    __syncthreads();
  }

  for (int j = 0; j < kWideLanes; ++j) {
    const int64_t column = b.first_line + across * kWideLanes + j;
    if (column >= member.columns) continue;
    const float bias = member.bias != nullptr ? Widen(member.bias[column]) : 0.0F;
    for (int i = 0; i < kWideLanes; ++i) {
      const int64_t row = a.first_line + down * kWideLanes + i;
      if (row < member.rows) member.result[row * member.columns + column] = Narrow<T>(sums[i][j] + bias);
    }
  }
}

}  // namespace sluice::cuda

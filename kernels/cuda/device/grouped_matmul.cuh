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
  bool along_lines;                // Whether a line is a run in memory.
  const int64_t* order = nullptr;  // If given, it lists the runs that make up the matrix.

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
      share.lane[piece] = 0;
      if (line >= lines || k >= depth) continue;
      int64_t run = along_lines ? line : k;
      if (order != nullptr) run = order[run];
      share.lane[piece] = Widen(data[along_lines ? run * depth + k : run * lines + line]);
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

// Calls store(row, column, sum) for this thread's square of the tile.
template <typename T, typename Store>
__device__ __forceinline__ void MultiplyTile(const SlabReader<T>& a, const SlabReader<T>& b, Store store) {
  __shared__ Slab a_slab;
  __shared__ Slab b_slab;
  const int down = static_cast<int>(threadIdx.x) / kSquaresAcross;
  const int across = static_cast<int>(threadIdx.x) % kSquaresAcross;

  float sums[kWideLanes][kWideLanes] = {};
  Pack<float, kSlabShare> a_share = a.Fetch(0);
  Pack<float, kSlabShare> b_share = b.Fetch(0);
  for (int64_t begin = 0; begin < a.depth; begin += kSlabDepth) {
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

  SLUICE_UNROLL
  for (int j = 0; j < kWideLanes; ++j) {
    const int64_t column = b.first_line + across * kWideLanes + j;
    SLUICE_UNROLL
    for (int i = 0; i < kWideLanes; ++i) {
      const int64_t row = a.first_line + down * kWideLanes + i;
      if (row < a.lines && column < b.lines) store(row, column, sums[i][j]);
    }
  }
}

__device__ __forceinline__ int64_t TilesFor(int64_t lines) {
  return (lines + kProductTile - 1) / kProductTile;
}

template <int kLanes, typename T>
__device__ __forceinline__ void Run(const GroupedProducts<T>& group) {
  const auto& member = group.members[MemberOfBlock(group)];
  const int64_t tiles_across = TilesFor(member.columns);
  const int64_t tile = blockIdx.x - member.first_block;
  const SlabReader<T> a{member.a, member.rows, member.depth, tile / tiles_across * kProductTile,
                        !group.a_by_columns};
  const SlabReader<T> b{member.b, member.columns, member.depth, tile % tiles_across * kProductTile,
                        group.b_by_columns};
  MultiplyTile(a, b, [&](int64_t row, int64_t column, float sum) {
    member.result[row * member.columns + column] =
        Narrow<T>(sum + (member.bias != nullptr ? Widen(member.bias[column]) : 0.0F));
  });
}

// Each thread takes a stretch of the rows, so that the list keeps their order.
template <int kLanes>
__device__ __forceinline__ void Run(const SortChoices& sort) {
  __shared__ int64_t found[kBlockThreads];
  const int64_t matrix = blockIdx.x;
  const int thread = static_cast<int>(threadIdx.x);
  const int64_t stretch = (sort.routes.rows + kBlockThreads - 1) / kBlockThreads;
  const auto for_own_rows = [&](auto visit) {
    for (int64_t row = thread * stretch; row < (thread + 1) * stretch && row < sort.routes.rows; ++row) {
      if (sort.routes.MatrixOf(row, sort.choices[row]) == matrix) visit(row);
    }
  };
  int64_t own = 0;
  for_own_rows([&](int64_t /*row*/) { ++own; });
  found[thread] = own;
  __syncthreads();
  int64_t place = 0;
  for (int before = 0; before < thread; ++before) place += found[before];
  if (sort.order == nullptr) {
    if (thread == kBlockThreads - 1) sort.counts[matrix] = place + own;
    return;
  }
  for (int64_t before = 0; before < matrix; ++before) place += sort.counts[before];
  for_own_rows([&](int64_t row) { sort.order[place++] = row; });
}

template <int kLanes, typename T>
__device__ __forceinline__ void Run(const RoutedProducts<T>& product) {
  const int64_t tiles_across = TilesFor(product.columns);
  const int64_t first_column = blockIdx.x % tiles_across * kProductTile;
  int64_t tile = blockIdx.x / tiles_across;
  int64_t matrix = 0;
  const int64_t* order = product.order;
  for (; matrix <= product.matrices; order += product.counts[matrix++]) {
    const int64_t tiles = TilesFor(product.outer ? product.width : product.counts[matrix]);
    if (tile < tiles) break;
    tile -= tiles;
  }
  if (matrix > product.matrices) return;
  const int64_t count = product.counts[matrix];
  // A row that chooses no matrix is a sum of no terms.
  const int64_t depth = product.outer ? count : matrix < product.matrices ? product.width : 0;
  const SlabReader<T> a{
      product.a, product.outer ? product.width : count, depth, tile * kProductTile, !product.outer, order};
  const SlabReader<T> b{product.outer ? product.b : product.b + matrix * product.width * product.columns,
                        product.columns,
                        depth,
                        first_column,
                        product.transposed,
                        product.outer ? order : nullptr};
  MultiplyTile(a, b, [&](int64_t row, int64_t column, float sum) {
    const int64_t place =
        (product.outer ? matrix * product.width + row : order[row]) * product.columns + column;
    if (product.f32_result)
      static_cast<float*>(product.result)[place] = sum;
    else
      static_cast<T*>(product.result)[place] = Narrow<T>(sum);
  });
}

}  // namespace sluice::cuda

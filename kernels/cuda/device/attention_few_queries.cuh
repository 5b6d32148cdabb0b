// Attention for a step of generation, whose few queries would fill neither a tile nor the GPU. The warps of a
// group's heads are neighbours, so all but the first find their keys and values in the cache.
#pragma once

#include <cfloat>
#include <cmath>

#include "kernels/cuda/device/attention.h"
#include "kernels/cuda/device/threads.cuh"
#include "kernels/shared/unroll.h"

namespace sluice::cuda {
namespace attention {

// A thread has every 32nd column of a row.
inline constexpr int kOwnColumns = kWidestWarpHead / kWarpThreads;
// The keys whose loads are under way at once.
inline constexpr int kKeysInFlight = 4;

// Calls visit(i, column) for each of the thread's columns.
template <typename Visit>
__device__ __forceinline__ void ForOwnColumns(int64_t size, Visit visit) {
  SLUICE_UNROLL for (int i = 0; i < kOwnColumns; ++i) {
    const int column = i * kWarpThreads + static_cast<int>(threadIdx.x) % kWarpThreads;
    if (column < size) visit(i, column);
  }
}

// `row` counts the queries of all heads.
template <typename T>
__device__ __forceinline__ void MakeShare(const FewQueriesOperands& operands, int64_t row, int64_t split,
                                          float* share) {
  const AttentionGeometry& geometry = operands.geometry;
  const AttentionMasks& masks = operands.masks;
  const int64_t query = row % geometry.queries;
  const int64_t head = row / geometry.queries % geometry.heads;
  const int64_t sample = row / geometry.queries / geometry.heads;
  const T* q = static_cast<const T*>(operands.q.data) + operands.q.strides.Offset(sample, head, query);
  const T* k =
      static_cast<const T*>(operands.k.data) + operands.k.strides.Offset(sample, head / geometry.group, 0);
  const T* v =
      static_cast<const T*>(operands.v.data) + operands.v.strides.Offset(sample, head / geometry.group, 0);
  const Reach keys = geometry.KeysSeenBy({query, query + 1}, geometry.FirstPosition(masks, sample));
  const auto sees = [&](int64_t key) {
    return key < keys.end &&
           (masks.key_segments == nullptr || masks.key_segments[sample * geometry.keys + key] ==
                                                 masks.query_segments[sample * geometry.queries + query]);
  };
  float own[kOwnColumns] = {};
  ForOwnColumns(geometry.size, [&](int i, int column) { own[i] = Widen(q[column]); });

  float sums[kOwnColumns] = {};
  float most = -FLT_MAX;
  float total = 0;
  for (int64_t first = keys.begin + split * kKeysInFlight; first < keys.end;
       first += operands.splits * kKeysInFlight) {
    float scores[kKeysInFlight] = {};
    float values[kKeysInFlight][kOwnColumns] = {};
    bool seen[kKeysInFlight];
    SLUICE_UNROLL for (int j = 0; j < kKeysInFlight; ++j) {
      seen[j] = sees(first + j);
      ForOwnColumns(seen[j] ? geometry.size : 0, [&](int i, int column) {
        scores[j] += own[i] * Widen(k[(first + j) * operands.k.strides.row + column]);
        values[j][i] = Widen(v[(first + j) * operands.v.strides.row + column]);
      });
    }
    SLUICE_UNROLL for (int j = 0; j < kKeysInFlight; ++j) {
      if (!seen[j]) continue;
      for (int distance = kWarpThreads / 2; distance > 0; distance /= 2)
        scores[j] += __shfl_xor_sync(~0U, scores[j], distance);
      const float score = scores[j] * geometry.scale;
      const float largest = fmaxf(most, score);
      const float decay = expf(most - largest);
      const float weight = expf(score - largest);
      most = largest;
      total = total * decay + weight;
      SLUICE_UNROLL for (int i = 0; i < kOwnColumns; ++i) sums[i] = sums[i] * decay + weight * values[j][i];
    }
  }
  ForOwnColumns(geometry.size, [&](int i, int column) { share[column] = sums[i]; });
  if (threadIdx.x % kWarpThreads != 0) return;
  share[geometry.size] = most;
  share[geometry.size + 1] = total;
}

}  // namespace attention

template <int kLanes>
__device__ __forceinline__ void Run(const AttendFew& operands) {
  const AttentionGeometry& geometry = operands.geometry;
  const int64_t rows = geometry.samples * geometry.heads * geometry.queries;
  const int64_t warp = FirstElement<1>() / kWarpThreads;
  if (warp >= rows * operands.splits) return;
  WithElement(operands.format, [&]<typename T>(T) {
    attention::MakeShare<T>(operands, warp % rows, warp / rows, operands.shares + warp * (geometry.size + 2));
  });
}

// A thread for each element of y.
template <int kLanes>
__device__ __forceinline__ void Run(const MergeAttentionShares& operands) {
  const AttentionGeometry& geometry = operands.geometry;
  const int64_t rows = geometry.samples * geometry.heads * geometry.queries;
  const int64_t row = FirstElement<1>() / geometry.size;
  const int64_t column = FirstElement<1>() % geometry.size;
  if (row >= rows) return;
  const auto share = [&](int64_t split) {
    return operands.shares + (split * rows + row) * (geometry.size + 2);
  };
  float most = -FLT_MAX;
  for (int64_t split = 0; split < operands.splits; ++split) most = fmaxf(most, share(split)[geometry.size]);
  float sum = 0;
  float total = 0;
  for (int64_t split = 0; split < operands.splits; ++split) {
    const float decay = expf(share(split)[geometry.size] - most);
    sum += decay * share(split)[column];
    total += decay * share(split)[geometry.size + 1];
  }
  const int64_t offset = geometry.Offset(operands.y.strides, row / geometry.queries, row % geometry.queries);
  WithElement(operands.format, [&]<typename T>(T) {
    static_cast<T*>(operands.y.data)[offset + column] = Narrow<T>(total == 0 ? 0 : sum / total);
  });
  if (column == 0) operands.log_sums[row] = most + logf(total);
}

}  // namespace sluice::cuda

// The arguments of the attention kernels.
#pragma once

#include <cstdint>

#include "kernels/shared/attention_math.h"
#include "kernels/shared/float_format.h"

namespace sluice::cuda {

// A block makes this many rows and columns of one head of its results.
inline constexpr int kAttentionTile = 64;
// The threads that share a row of a tile. They are in one warp.
inline constexpr int kAttentionRowThreads = 16;

struct Heads {
  void* data = nullptr;
  HeadStrides strides;
};

struct AttentionOperands {
  AttentionGeometry geometry;
  FloatFormat format = FloatFormat::kF32;
  int64_t row_tiles = 0;
  int64_t column_tiles = 0;
  Heads q, k, v, y;
  float* log_sums = nullptr;
  AttentionMasks masks;
  const int64_t* step = nullptr;  // Optional.
};

struct Attend : AttentionOperands {};

// With few queries, `splits` warps share out the keys that one query sees. Each leaves a share: the weighted
// sums of its values, its largest score and the sum of its weights.
struct FewQueriesOperands : AttentionOperands {
  int64_t splits = 0;
  float* shares = nullptr;  // [splits][queries of all heads][size + 2]
};

// In this order.
struct AttendFew : FewQueriesOperands {};
struct MergeAttentionShares : FewQueriesOperands {};

struct AttentionGradOperands : AttentionOperands {
  Heads dy, dq, dk, dv;
  float* means = nullptr;  // y . dy for each query, which is the mean gradient of its probabilities.
};

// In this order. Each sum belongs to one thread, so the last two both compute the scores.
struct AttentionMeans : AttentionGradOperands {};
struct AttentionQueryGrad : AttentionGradOperands {};
struct AttentionKeyGrad : AttentionGradOperands {};

#define SLUICE_ATTENTION_KERNELS(X) \
  X(Attend, 1)                      \
  X(AttendFew, 1)                   \
  X(MergeAttentionShares, 1)        \
  X(AttentionMeans, 1)              \
  X(AttentionQueryGrad, 1)          \
  X(AttentionKeyGrad, 1)

}  // namespace sluice::cuda

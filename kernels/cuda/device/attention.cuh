// Attention and its gradients. A block owns a tile of queries or of keys, and walks over the tiles of the
// other kind that it has to do with. Every product goes through two tiles of shared memory, and each thread
// keeps a square of it in registers. A head wider than a tile has several blocks, which all compute the
// scores.
#pragma once

#include <cfloat>
#include <cmath>

#include "kernels/cuda/device/attention.h"
#include "kernels/cuda/device/threads.cuh"
#include "kernels/shared/unroll.h"

namespace sluice::cuda {
namespace attention {

inline constexpr int kTile = kAttentionTile;
inline constexpr int kSide = kTile / kAttentionRowThreads;
static_assert(kAttentionRowThreads * kAttentionRowThreads == kBlockThreads);

using Quad = Pack<float, kSide>;
using Square = float[kSide][kSide];

struct Shared {
  // The operands of a product, by depth. The padding spreads writes along the depth over the banks.
  Quad left[kTile][kAttentionRowThreads + 1];
  Quad right[kTile][kAttentionRowThreads + 1];
  // Of a tile's queries.
  DropoutSeed seeds[kTile];
  float log_sums[kTile];
  float means[kTile];
};

// Up to a tile of rows, or of columns.
struct Span {
  int64_t begin;
  int size;
};

__device__ __forceinline__ Span SpanAt(int64_t begin, int64_t end) {
  return {begin, static_cast<int>(end - begin < kTile ? end - begin : kTile)};
}

// Some elements of a square.
struct Pairs {
  unsigned bits = 0;

  __device__ __forceinline__ void Add(int i, int j) { bits |= 1U << (i * kSide + j); }
  __device__ __forceinline__ bool Has(int i, int j) const { return (bits >> (i * kSide + j) & 1U) != 0; }
};

template <typename Visit>
__device__ __forceinline__ void ForEachOfSquare(Visit visit) {
  SLUICE_UNROLL for (int i = 0; i < kSide; ++i) { SLUICE_UNROLL for (int j = 0; j < kSide; ++j) visit(i, j); }
}

template <typename Combine>
__device__ __forceinline__ float OverRow(float value, Combine combine) {
  for (int distance = kAttentionRowThreads / 2; distance > 0; distance /= 2)
    value = combine(value, __shfl_xor_sync(~0U, value, distance));
  return value;
}

__device__ __forceinline__ float SumOverRow(float value) {
  return OverRow(value, [](float a, float b) { return a + b; });
}

// A thread's part in its block's work. All threads must call the functions that have barriers.
class Block {
 public:
  // Causal work grows with the query and shrinks with the key, and the longest blocks should start first.
  __device__ __forceinline__ Block(const AttentionOperands& operands, Shared& shared, bool owns_keys)
      : geometry_(operands.geometry), masks_(operands.masks), format_(operands.format), shared_(shared) {
    const int64_t line = blockIdx.x / operands.column_tiles;
    const int64_t tile = line % operands.row_tiles;
    const int64_t heads = owns_keys ? geometry_.heads / geometry_.group : geometry_.heads;
    sample_ = static_cast<int>(line / operands.row_tiles / heads);
    own_head_ = static_cast<int>(line / operands.row_tiles % heads);
    other_head_ = static_cast<int>(owns_keys ? own_head_ * geometry_.group : own_head_ / geometry_.group);
    owns_keys_ = owns_keys;
    own_ = owns_keys ? SpanAt(tile * kTile, geometry_.keys)
                     : SpanAt((operands.row_tiles - 1 - tile) * kTile, geometry_.queries);
    columns_ = SpanAt(blockIdx.x % operands.column_tiles * kTile, geometry_.size);
  }

  __device__ __forceinline__ Span own() const { return own_; }
  // The keys that its queries may see, or the queries that may see its keys.
  __device__ __forceinline__ Reach Others() const {
    const Reach own{own_.begin, own_.begin + own_.size};
    const int64_t first_position = geometry_.FirstPosition(masks_, sample_);
    return owns_keys_ ? geometry_.QueriesSeeing(own, first_position)
                      : geometry_.KeysSeenBy(own, first_position);
  }
  // Turns a block of keys to the next head of its group.
  __device__ __forceinline__ void NextHead() { ++other_head_; }
  // Of an element of the thread's square, in its tile.
  static __device__ __forceinline__ int Row(int i) { return Down() * kSide + i; }
  static __device__ __forceinline__ int Column(int j) { return Across() * kSide + j; }
  // In an array with an entry for each query of each head.
  __device__ __forceinline__ int64_t IndexOf(int64_t query) const {
    return QueryHead() * geometry_.queries + query;
  }
  // One thread does, for each row.
  __device__ __forceinline__ bool Leads(int i) const {
    return columns_.begin == 0 && Across() == 0 && Row(i) < own_.size;
  }

  // What this and ReadStatistics put in shared memory is there after the next barrier.
  __device__ __forceinline__ void MakeSeeds(const int64_t* step, Span queries) const {
    if (geometry_.dropout.threshold == 0 || threadIdx.x >= kTile) return;
    shared_.seeds[threadIdx.x] =
        geometry_.SeedOf(geometry_.DropoutKey(step), QueryHead(), queries.begin + threadIdx.x);
  }
  __device__ __forceinline__ void ReadStatistics(const AttentionGradOperands& operands, Span queries) const {
    if (static_cast<int>(threadIdx.x) >= queries.size) return;
    shared_.log_sums[threadIdx.x] = operands.log_sums[IndexOf(queries.begin + threadIdx.x)];
    shared_.means[threadIdx.x] = operands.means[IndexOf(queries.begin + threadIdx.x)];
  }

  // Sets the pairs of the thread's square in which the query sees the key. False if no thread has any.
  __device__ __forceinline__ bool Look(Span other, Pairs& seen) const {
    const Span queries = owns_keys_ ? other : own_;
    const Span keys = owns_keys_ ? own_ : other;
    const int64_t lead = geometry_.FirstPosition(masks_, sample_) + queries.begin - keys.begin;
    // The bounds of key - query within the tiles.
    const Reach near{-kTile, kTile};
    const int most = geometry_.causal ? static_cast<int>(near.Clamp(lead)) : kTile;
    const int least = geometry_.causal ? static_cast<int>(near.Clamp(lead - geometry_.window + 1)) : -kTile;
    const bool segments = masks_.key_segments != nullptr;
    const int64_t first_query = sample_ * geometry_.queries + queries.begin;
    const int64_t first_key = sample_ * geometry_.keys + keys.begin;
    seen = {};
    ForEachOfSquare([&](int i, int j) {
      const int query = owns_keys_ ? Column(j) : Row(i);
      const int key = owns_keys_ ? Row(i) : Column(j);
      if (query < queries.size && key < keys.size && key - query >= least && key - query <= most &&
          (!segments || masks_.query_segments[first_query + query] == masks_.key_segments[first_key + key])) {
        seen.Add(i, j);
      }
    });
    return !segments || __syncthreads_or(static_cast<int>(seen.bits)) != 0;
  }
  // What dropout multiplies a probability by.
  __device__ __forceinline__ float Gain(int query, int64_t key) const {
    if (geometry_.dropout.threshold == 0) return 1;
    const DropoutSeed seed = shared_.seeds[query];
    const auto draw = static_cast<int32_t>(DropoutDraw(seed.start, seed.stride, static_cast<uint32_t>(key)));
    return draw < geometry_.dropout.threshold ? 0 : geometry_.dropout.gain;
  }

  // products[own][other] += a[own] . b[other]
  __device__ __forceinline__ void Compare(const Heads& a, const Heads& b, Span other,
                                          Square& products) const {
    for (int64_t begin = 0; begin < geometry_.size; begin += kTile) {
      const Span depth = SpanAt(begin, geometry_.size);
      Fetch(a, own_head_, own_, depth, [&](int quad, int k, Quad values) { shared_.left[k][quad] = values; });
      Fetch(b, other_head_, other, depth,
            [&](int quad, int k, Quad values) { shared_.right[k][quad] = values; });
      Multiply(depth.size, products);
    }
  }

  // sums[own] += the sum over the others of weights[own][other] * b[other]
  __device__ __forceinline__ void AddWeighted(const Square& weights, const Heads& b, Span other,
                                              Square& sums) const {
    ForEachOfSquare([&](int i, int j) { shared_.left[Column(j)][Down()].lane[i] = weights[i][j]; });
    Fetch(b, other_head_, other, columns_, [&](int quad, int column, Quad values) {
      SLUICE_UNROLL for (int i = 0; i < kSide; ++i) {
        shared_.right[quad * kSide + i][column / kSide].lane[column % kSide] = values.lane[i];
      }
    });
    Multiply(other.size, sums);
  }

  __device__ __forceinline__ void Write(const Square& values, const Heads& to) const {
    const int64_t first = to.strides.Offset(sample_, own_head_, own_.begin) + columns_.begin;
    WithElement(format_, [&]<typename T>(T) {
      ForEachOfSquare([&](int i, int j) {
        if (Row(i) < own_.size && Column(j) < columns_.size)
          static_cast<T*>(to.data)[first + Row(i) * to.strides.row + Column(j)] = Narrow<T>(values[i][j]);
      });
    });
  }

 private:
  // Over all samples.
  __device__ __forceinline__ int64_t QueryHead() const {
    return sample_ * geometry_.heads + (owns_keys_ ? other_head_ : own_head_);
  }
  static __device__ __forceinline__ int Down() {
    return static_cast<int>(threadIdx.x) / kAttentionRowThreads;
  }
  static __device__ __forceinline__ int Across() {
    return static_cast<int>(threadIdx.x) % kAttentionRowThreads;
  }

  // Calls `put` with each of the thread's pieces of a tile: kSide rows of one column, with zeros outside.
  // Neighbouring threads read neighbours in memory.
  template <typename Put>
  __device__ __forceinline__ void Fetch(const Heads& from, int head, Span rows, Span columns, Put put) const {
    constexpr int kPieces = kTile * kAttentionRowThreads / kBlockThreads;
    const int column = static_cast<int>(threadIdx.x) % kTile;
    const int first_quad = static_cast<int>(threadIdx.x) / kTile * kPieces;
    const int rows_left = column < columns.size ? rows.size - first_quad * kSide : 0;
    int64_t offset =
        from.strides.Offset(sample_, head, rows.begin + first_quad * kSide) + columns.begin + column;
    WithElement(format_, [&]<typename T>(T) {
      SLUICE_UNROLL for (int piece = 0; piece < kPieces; ++piece) {
        Quad values;
        SLUICE_UNROLL for (int i = 0; i < kSide; ++i, offset += from.strides.row) {
          values.lane[i] =
              piece * kSide + i < rows_left ? Widen(static_cast<const T*>(from.data)[offset]) : 0;
        }
        put(first_quad + piece, column, values);
      }
    });
  }

  __device__ __forceinline__ void Multiply(int depth, Square& sums) const {
    __syncthreads();
    for (int k = 0; k < depth; ++k) {
      const Quad left = shared_.left[k][Down()];
      const Quad right = shared_.right[k][Across()];
      ForEachOfSquare([&](int i, int j) { sums[i][j] += left.lane[i] * right.lane[j]; });
    }
    __syncthreads();
  }

  const AttentionGeometry& geometry_;
  const AttentionMasks& masks_;
  FloatFormat format_;
  Shared& shared_;
  bool owns_keys_;
  int sample_;
  // Within the sample. One is a query head, and the other its key head.
  int own_head_;
  int other_head_;
  Span own_;
  Span columns_;
};

// Sets the probabilities after dropout, and the gradients of q k^T. Both start as zeros.
template <bool kOwnsKeys>
__device__ __forceinline__ void ScoreGradients(const AttentionGradOperands& operands, const Block& block,
                                               const Shared& shared, Span other, Pairs pairs, Square& weights,
                                               Square& grads) {
  const Span keys = kOwnsKeys ? block.own() : other;
  const float scale = operands.geometry.scale;
  block.Compare(kOwnsKeys ? operands.k : operands.q, kOwnsKeys ? operands.q : operands.k, other, weights);
  block.Compare(kOwnsKeys ? operands.v : operands.dy, kOwnsKeys ? operands.dy : operands.v, other, grads);
  ForEachOfSquare([&](int i, int j) {
    const int query = kOwnsKeys ? Block::Column(j) : Block::Row(i);
    const int key = kOwnsKeys ? Block::Row(i) : Block::Column(j);
    const bool seen = pairs.Has(i, j);
    const float probability = seen ? expf(weights[i][j] * scale - shared.log_sums[query]) : 0;
    const float gain = block.Gain(query, keys.begin + key);
    weights[i][j] = probability * gain;
    grads[i][j] = seen ? probability * scale * (grads[i][j] * gain - shared.means[query]) : 0;
  });
}

}  // namespace attention

template <int kLanes>
__device__ __forceinline__ void Run(const Attend& operands) {
  using attention::Block;
  using attention::kSide;
  __shared__ attention::Shared shared;
  const Block block(operands, shared, false);
  const AttentionGeometry& geometry = operands.geometry;
  const attention::Span queries = block.own();
  block.MakeSeeds(operands.step, queries);
  __syncthreads();

  attention::Square sums = {};
  float most[kSide];
  float total[kSide] = {};  // Of this thread's columns.
  SLUICE_UNROLL for (float& value : most) value = -FLT_MAX;
  const Reach others = block.Others();
  for (int64_t begin = others.begin; begin < others.end; begin += kAttentionTile) {
    const attention::Span keys = attention::SpanAt(begin, others.end);
    attention::Pairs seen;
    if (!block.Look(keys, seen)) continue;
    attention::Square scores = {};
    block.Compare(operands.q, operands.k, keys, scores);
    SLUICE_UNROLL for (int i = 0; i < kSide; ++i) {
      float largest = most[i];
      SLUICE_UNROLL for (int j = 0; j < kSide; ++j) {
        scores[i][j] = seen.Has(i, j) ? scores[i][j] * geometry.scale : -INFINITY;
        largest = fmaxf(largest, scores[i][j]);
      }
      largest = attention::OverRow(largest, [](float a, float b) { return fmaxf(a, b); });
      const float decay = expf(most[i] - largest);
      most[i] = largest;
      total[i] *= decay;
      SLUICE_UNROLL for (int j = 0; j < kSide; ++j) {
        const float weight = expf(scores[i][j] - largest);
        total[i] += weight;
        scores[i][j] = weight * block.Gain(Block::Row(i), begin + Block::Column(j));
        sums[i][j] *= decay;
      }
    }
    block.AddWeighted(scores, operands.v, keys, sums);
  }

  SLUICE_UNROLL for (int i = 0; i < kSide; ++i) {
    const float sum = attention::SumOverRow(total[i]);
    const float factor = sum == 0 ? 0 : 1 / sum;
    SLUICE_UNROLL for (float& value : sums[i]) value *= factor;
    if (block.Leads(i)) operands.log_sums[block.IndexOf(queries.begin + Block::Row(i))] = most[i] + logf(sum);
  }
  block.Write(sums, operands.y);
}

template <int kLanes>
__device__ __forceinline__ void Run(const AttentionMeans& operands) {
  const AttentionGeometry& geometry = operands.geometry;
  const int64_t index = FirstElement<1>() / kAttentionRowThreads;
  const int lane = static_cast<int>(threadIdx.x) % kAttentionRowThreads;
  const bool inside = index < geometry.samples * geometry.heads * geometry.queries;
  const auto offset = [&](const Heads& heads) {
    return geometry.Offset(heads.strides, index / geometry.queries, index % geometry.queries);
  };
  const int64_t y = offset(operands.y);
  const int64_t dy = offset(operands.dy);
  float sum = 0;
  WithElement(operands.format, [&]<typename T>(T) {
    for (int64_t i = lane; inside && i < geometry.size; i += kAttentionRowThreads) {
      sum += Widen(static_cast<const T*>(operands.y.data)[y + i]) *
             Widen(static_cast<const T*>(operands.dy.data)[dy + i]);
    }
  });
  sum = attention::SumOverRow(sum);
  if (inside && lane == 0) operands.means[index] = sum;
}

template <int kLanes>
__device__ __forceinline__ void Run(const AttentionQueryGrad& operands) {
  __shared__ attention::Shared shared;
  const attention::Block block(operands, shared, false);
  const attention::Span queries = block.own();
  block.MakeSeeds(operands.step, queries);
  block.ReadStatistics(operands, queries);
  attention::Square dq = {};
  const Reach others = block.Others();
  for (int64_t begin = others.begin; begin < others.end; begin += kAttentionTile) {
    const attention::Span keys = attention::SpanAt(begin, others.end);
    attention::Pairs seen;
    if (!block.Look(keys, seen)) continue;
    attention::Square weights = {};
    attention::Square grads = {};
    attention::ScoreGradients<false>(operands, block, shared, keys, seen, weights, grads);
    block.AddWeighted(grads, operands.k, keys, dq);
  }
  block.Write(dq, operands.dq);
}

template <int kLanes>
__device__ __forceinline__ void Run(const AttentionKeyGrad& operands) {
  __shared__ attention::Shared shared;
  attention::Block block(operands, shared, true);
  const Reach others = block.Others();
  attention::Square dk = {};
  attention::Square dv = {};
  for (int head = 0; head < operands.geometry.group; ++head, block.NextHead()) {
    for (int64_t begin = others.begin; begin < others.end; begin += kAttentionTile) {
      const attention::Span queries = attention::SpanAt(begin, others.end);
      attention::Pairs seen;
      if (!block.Look(queries, seen)) continue;
      block.MakeSeeds(operands.step, queries);
      block.ReadStatistics(operands, queries);
      attention::Square weights = {};
      attention::Square grads = {};
      attention::ScoreGradients<true>(operands, block, shared, queries, seen, weights, grads);
      block.AddWeighted(grads, operands.q, queries, dk);
      block.AddWeighted(weights, operands.dy, queries, dv);
    }
  }
  block.Write(dk, operands.dk);
  block.Write(dv, operands.dv);
}

}  // namespace sluice::cuda

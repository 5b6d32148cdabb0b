// Attention's inner loops. They work on blocks with a column for each query, so that a softmax never has to
// combine the lanes of a vector. Every row of every matrix has room for whole vectors.
#pragma once

#include <cstdint>

#include "kernels/shared/attention_math.h"

namespace sluice::cpu {

// The most queries, and the most keys, of a block. It is also the pitch of a block's rows.
inline constexpr int64_t kAttentionBlock = 64;

// Which matrix of a product has nothing of interest below its diagonal.
enum class Triangle : uint8_t { kNone, kLeft, kRight, kResult };

// C (+)= A B, where A is [rows, depth] and B is [depth, columns].
struct BlockProduct {
  int64_t rows = 0;
  int64_t depth = 0;
  int64_t columns = 0;
  const float* a = nullptr;
  int64_t a_row = 0;   // From one row of A to the next.
  int64_t a_step = 1;  // From one element of a row to the next.
  const float* b = nullptr;
  float* c = nullptr;
  int64_t pitch = 0;  // Of B and of C.
  bool accumulate = false;
  Triangle triangle = Triangle::kNone;
};

// What is kept for each query of a block.
struct QueryState {
  float shift[kAttentionBlock];  // Subtracted from the scores: their maximum so far, or the log sum.
  float sum[kAttentionBlock];    // Of the weights so far, or of y * dy.
  uint32_t seed_start[kAttentionBlock];
  uint32_t seed_stride[kAttentionBlock];
};

// The scores of some keys and some queries.
struct ScoreBlock {
  int64_t first_key = 0;
  int64_t keys = 0;
  int64_t queries = 0;
  bool diagonal = false;  // Whether query i of the block sees at most its keys 0 to i.
  // For each key, a bit for each query that sees it. Null if all see all.
  const uint64_t* seen_by = nullptr;
  bool first = false;  // Whether these queries have met no keys before.
  float* scores = nullptr;
};

struct FloatRows {
  const float* data = nullptr;
  int64_t pitch = 0;
};

// The few queries of each head of a group, and one block of their keys and values. Here vectors lie along
// the rows.
struct FewQueries {
  FloatRows queries;
  FloatRows keys;
  FloatRows values;
  bool more_follow = false;  // Whether the next block is worth fetching.
  // For each query, a row of weighted sums of the values, and then a vector that begins with the largest
  // score and the sum of the weights.
  float* shares = nullptr;
};

struct AttentionLoops {
  void (*multiply)(const BlockProduct& product);
  // to[j][i] = from[i][j] * factor. It goes on to whole vectors in both directions.
  void (*transpose)(const float* from, int64_t from_pitch, int64_t rows, int64_t columns, float factor,
                    float* to, int64_t to_pitch);
  // The product of each row of `a` with that of `b`.
  void (*dots)(const float* a, const float* b, int64_t pitch, int64_t rows, int64_t columns, float* out);
  // One step of an online softmax. Turns scores into weights, less those that are dropped, and brings the
  // state, and after the first keys the weighted sums of values, to the new maximum.
  void (*weigh)(const AttentionGeometry& geometry, const ScoreBlock& block, QueryState& state, float* sums);
  // Turns the weighted sums into y, and the shifts into log sums.
  void (*normalize)(const AttentionGeometry& geometry, int64_t queries, QueryState& state, float* sums);
  // Turns scores into probabilities after dropout, and their gradients into those of q k^T.
  void (*weigh_grad)(const AttentionGeometry& geometry, const ScoreBlock& block, const QueryState& state,
                     float* grads);
  // Makes a block's shares of the results.
  void (*attend_few)(const AttentionGeometry& geometry, const ScoreBlock& block, const FewQueries& few);
  // Makes y, a row of `width`, from one query's shares, and returns its log sum.
  float (*merge)(FloatRows shares, int64_t count, int64_t width, float* y);
};

}  // namespace sluice::cpu

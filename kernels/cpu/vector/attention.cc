#include <cfloat>

#include "kernels/cpu/vector/attention_loops.h"
#include "kernels/cpu/vector/functions.h"
#include "kernels/cpu/vector/transpose.h"
#include "kernels/shared/unroll.h"

namespace sluice::cpu::SLUICE_ISA {
namespace {

using Words = uint32_t __attribute__((vector_size(sizeof(Vector))));

// ---- Products. Unlike those of gemm.cc, their operands are in the cache already and are not in panels.

template <int kRows, int kVectors>
SLUICE_PORTABLE void MultiplyTile(const BlockProduct& product, int64_t row, int64_t column) {
  const int64_t begin = product.triangle == Triangle::kLeft ? row : 0;
  const int64_t end =
      product.triangle == Triangle::kRight ? Min(product.depth, column + kPanelWidth) : product.depth;
  const int64_t pitch = product.pitch;
  const int64_t step = product.a_step;
  const float* a[kRows];
  SLUICE_UNROLL for (int i = 0; i < kRows; ++i) a[i] = product.a + (row + i) * product.a_row;
  const float* b = product.b + begin * pitch + column;
  Vector sums[kRows][kVectors] = {};
  int64_t k = begin * step;
#pragma GCC unroll 2
  for (int64_t left = end - begin; left > 0; --left, b += pitch, k += step) {
    asm("" : "+r"(k));  // One index for all rows, and not a pointer for each.
    Vector right[kVectors];
    SLUICE_UNROLL for (int j = 0; j < kVectors; ++j) right[j] = Load(b + j * kLanes);
    SLUICE_UNROLL for (int i = 0; i < kRows; ++i) {
      SLUICE_UNROLL for (int j = 0; j < kVectors; ++j) sums[i][j] += a[i][k] * right[j];
    }
  }
  float* c = product.c + row * pitch + column;
  if (product.accumulate) {
    SLUICE_UNROLL for (int i = 0; i < kRows; ++i) {
      SLUICE_UNROLL for (int j = 0; j < kVectors; ++j) sums[i][j] += Load(c + i * pitch + j * kLanes);
    }
  }
  SLUICE_UNROLL for (int i = 0; i < kRows; ++i) {
    SLUICE_UNROLL for (int j = 0; j < kVectors; ++j) Store(sums[i][j], c + i * pitch + j * kLanes);
  }
}

// The tiles of kRows rows from `column` on: wide ones while they fit, then narrower ones.
template <int kRows, int kVectors = kPanelVectors>
void MultiplyRows(const BlockProduct& product, int64_t row, int64_t column) {
  for (; product.columns - column > (kVectors - 1) * kLanes; column += kVectors * kLanes)
    MultiplyTile<kRows, kVectors>(product, row, column);
  if constexpr (kVectors > 1) {
    if (column < product.columns) MultiplyRows<kRows, kVectors / 2>(product, row, column);
  }
}

void Multiply(const BlockProduct& product) {
  for (int64_t row = 0; row < product.rows;) {
    const int64_t left = product.rows - row;
    const int64_t column = product.triangle == Triangle::kResult ? row / kLanes * kLanes : 0;
    // Fewer than four rows cannot keep the multipliers busy, so 8 are not cut into 6 and 2.
    if (left >= kTileRows && left != 8) {
      MultiplyRows<kTileRows>(product, row, column);
      row += kTileRows;
    } else if (left >= 4) {
      MultiplyRows<4>(product, row, column);
      row += 4;
    } else {
      MultiplyRows<1>(product, row++, column);
    }
  }
}

void TransposeBlock(const float* from, int64_t from_pitch, int64_t rows, int64_t columns, float factor,
                    float* to, int64_t to_pitch) {
  for (int64_t row = 0; row < rows; row += kLanes) {
    for (int64_t column = 0; column < columns; column += kLanes) {
      Vector square[kLanes];
      SLUICE_UNROLL
      for (int i = 0; i < kLanes; ++i) square[i] = Load(from + (row + i) * from_pitch + column) * factor;
      Transpose(square);
      SLUICE_UNROLL for (int i = 0; i < kLanes; ++i) Store(square[i], to + (column + i) * to_pitch + row);
    }
  }
}

void Dots(const float* a, const float* b, int64_t pitch, int64_t rows, int64_t columns, float* out) {
  for (int64_t row = 0; row < rows; ++row, a += pitch, b += pitch) {
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int64_t i = 0; i < columns; ++i) sum += a[i] * b[i];
    out[row] = sum;
  }
}

// ---- Softmax, for one vector of queries at a time

// Makes the scores that a query does not see -inf, as far as any of the vector's queries sees, and returns
// how many keys that is.
SLUICE_PORTABLE int64_t Mask(const ScoreBlock& block, int64_t column) {
  if (block.seen_by == nullptr) return block.keys;
  constexpr int32_t kAllLanes = (1 << kLanes) - 1;
  Integers lanes;
  for (int i = 0; i < kLanes; ++i) lanes[i] = 1 << i;
  const int64_t seen = block.diagonal ? Min(block.keys, column + kLanes) : block.keys;
  for (int64_t key = 0; key < seen; ++key) {
    const auto seen_by = static_cast<int32_t>(block.seen_by[key] >> column & kAllLanes);
    float* scores = block.scores + key * kAttentionBlock + column;
    if (seen_by != kAllLanes) Store((lanes & seen_by) == 0 ? Vector{} - INFINITY : Load(scores), scores);
  }
  return seen;
}

// A tile of a product may reach beyond the keys that are seen.
SLUICE_PORTABLE void ClearUnseen(int64_t seen, int64_t keys, float* weights) {
  for (int64_t key = seen; key < keys; ++key) Store(Vector{}, weights + key * kAttentionBlock);
}

SLUICE_PORTABLE void ScaleColumns(Vector factors, int64_t rows, float* sums) {
  for (int64_t row = 0; row < rows; ++row, sums += kAttentionBlock) Store(Load(sums) * factors, sums);
}

class Dropper {
 public:
  SLUICE_PORTABLE Dropper(const AttentionDropout& dropout, const ScoreBlock& block, const QueryState& state,
                          int64_t column)
      : threshold_(dropout.threshold), first_key_(block.first_key) {
    memcpy(&start_, state.seed_start + column, sizeof start_);
    memcpy(&stride_, state.seed_stride + column, sizeof stride_);
  }

  // `values`, with zeros where this key of the block is dropped.
  SLUICE_PORTABLE Vector Apply(int64_t key, Vector values) const {
    if (threshold_ == 0) return values;
    const Words draws = DropoutDraw(start_, stride_, static_cast<uint32_t>(first_key_ + key));
    return BitCast<Integers>(draws) < threshold_ ? Vector{} : values;
  }

 private:
  int32_t threshold_;
  int64_t first_key_;
  Words start_;
  Words stride_;
};

SLUICE_PORTABLE Vector Larger(Vector a, Vector b) { return a > b ? a : b; }

void Weigh(const AttentionGeometry& geometry, const ScoreBlock& block, QueryState& state, float* sums) {
  for (int64_t column = 0; column < block.queries; column += kLanes) {
    const int64_t seen = Mask(block, column);
    float* scores = block.scores + column;
    const Vector before = Load(state.shift + column);
    // From both ends, for two chains that do not wait for each other.
    Vector most = before;
    Vector other = before;
    for (int64_t low = 0, high = seen - 1; low <= high; ++low, --high) {
      most = Larger(most, Load(scores + low * kAttentionBlock));
      other = Larger(other, Load(scores + high * kAttentionBlock));
    }
    most = Larger(most, other);
    const Dropper dropper(geometry.dropout, block, state, column);
    Vector sum{};
    for (int64_t key = 0; key < seen; ++key) {
      const Vector weight = DecayingExp(Load(scores + key * kAttentionBlock) - most);
      sum += weight;
      Store(dropper.Apply(key, weight), scores + key * kAttentionBlock);
    }
    ClearUnseen(seen, block.keys, scores);
    const Vector decay = DecayingExp(before - most);
    Store(most, state.shift + column);
    Store(Load(state.sum + column) * decay + sum, state.sum + column);
    if (!block.first) ScaleColumns(decay, geometry.size, sums + column);
  }
}

void Normalize(const AttentionGeometry& geometry, int64_t queries, QueryState& state, float* sums) {
  for (int64_t column = 0; column < queries; column += kLanes) {
    const Vector sum = Load(state.sum + column);
    ScaleColumns(sum == 0 ? Vector{} : geometry.dropout.gain / sum, geometry.size, sums + column);
  }
#pragma omp simd
  for (int64_t i = 0; i < kAttentionBlock; ++i) state.shift[i] += logf(state.sum[i]);
}

void WeighGrad(const AttentionGeometry& geometry, const ScoreBlock& block, const QueryState& state,
               float* grads) {
  const float scale = geometry.scale;
  const Vector gain = Vector{} + geometry.dropout.gain;
  for (int64_t column = 0; column < block.queries; column += kLanes) {
    const int64_t seen = Mask(block, column);
    float* scores = block.scores + column;
    const Vector log_sum = Load(state.shift + column);
    const Vector mean = Load(state.sum + column);
    const Dropper dropper(geometry.dropout, block, state, column);
    for (int64_t key = 0; key < seen; ++key) {
      float* grad = grads + key * kAttentionBlock + column;
      const Vector probability = DecayingExp(Load(scores + key * kAttentionBlock) - log_sum);
      const Vector kept = dropper.Apply(key, gain);
      Store(probability * scale * (Load(grad) * kept - mean), grad);
      Store(probability * kept, scores + key * kAttentionBlock);
    }
    ClearUnseen(seen, block.keys, scores);
    ClearUnseen(seen, block.keys, grads + column);
  }
}

// ---- Few queries

// A tile is so many queries by so many keys, or vectors of a value. Whoever loads from a row also fetches
// from the one `ahead` of it, so that memory is never idle.
constexpr int kFewRows = 3;
constexpr int kFewColumns = 4;

// Lane i is the sum of the lanes of vector i.
template <int kBit = kLanes / 2>
SLUICE_PORTABLE Vector SumEach(Vector (&vectors)[kLanes]) {
  SLUICE_UNROLL for (int i = 0; i < kBit; ++i) {
    SwapLanes<kBit>(vectors[i], vectors[i + kBit], std::make_integer_sequence<int, kLanes>{});
    vectors[i] += vectors[i + kBit];
  }
  if constexpr (kBit > 1) return SumEach<kBit / 2>(vectors);
  return vectors[0];
}

// The scores of a vector of keys from `first` on. Those from `end` on repeat the last.
template <int kRows>
SLUICE_PORTABLE void ScoreKeys(FloatRows queries, FloatRows keys, int64_t first, int64_t end, int64_t ahead,
                               float scale, float (&scores)[kRows][kAttentionBlock]) {
  Vector products[kRows][kLanes];
  for (int key = 0; key < kLanes; key += kFewColumns) {
    const float* rows[kFewColumns];
    SLUICE_UNROLL for (int j = 0; j < kFewColumns; ++j) rows[j] =
        keys.data + Min(first + key + j, end - 1) * keys.pitch;
    Vector sums[kRows][kFewColumns] = {};
    for (int64_t column = 0; column < queries.pitch; column += kLanes) {
      Vector left[kRows];
      SLUICE_UNROLL for (int i = 0; i < kRows; ++i) left[i] = Load(queries.data + i * queries.pitch + column);
      SLUICE_UNROLL for (int j = 0; j < kFewColumns; ++j) {
        __builtin_prefetch(rows[j] + ahead * keys.pitch + column);
        const Vector right = Load(rows[j] + column);
        SLUICE_UNROLL for (int i = 0; i < kRows; ++i) sums[i][j] += left[i] * right;
      }
    }
    SLUICE_UNROLL for (int i = 0; i < kRows; ++i) {
      SLUICE_UNROLL for (int j = 0; j < kFewColumns; ++j) products[i][key + j] = sums[i][j];
    }
  }
  SLUICE_UNROLL for (int i = 0; i < kRows; ++i) Store(SumEach(products[i]) * scale, scores[i] + first);
}

// Each share's weighted sum of `count` values, for the columns from `column` on.
template <int kRows, int kVectors = kFewColumns>
void SumValues(const float (&weights)[kRows][kAttentionBlock], FloatRows values, int64_t count, int64_t ahead,
               int64_t column, int64_t width, float* shares) {
  for (; column + kVectors * kLanes <= width; column += kVectors * kLanes) {
    Vector sums[kRows][kVectors] = {};
    const float* row = values.data + column;
    for (int64_t key = 0; key < count; ++key, row += values.pitch) {
      SLUICE_UNROLL for (int j = 0; j < kVectors; ++j) {
        if (j * kLanes % 16 == 0) __builtin_prefetch(row + ahead * values.pitch + j * kLanes);
        const Vector value = Load(row + j * kLanes);
        SLUICE_UNROLL for (int i = 0; i < kRows; ++i) sums[i][j] += weights[i][key] * value;
      }
    }
    SLUICE_UNROLL for (int i = 0; i < kRows; ++i) {
      SLUICE_UNROLL for (int j = 0; j < kVectors; ++j)
          Store(sums[i][j], shares + i * (width + kLanes) + column + j * kLanes);
    }
  }
  if constexpr (kVectors > 1) {
    if (column < width) SumValues<kRows, kVectors / 2>(weights, values, count, ahead, column, width, shares);
  }
}

// Turns a block's scores into weights, and writes the largest score and the sum of the weights.
SLUICE_PORTABLE void WeighRow(float* scores, float* statistics) {
  Vector lanes = Vector{} - FLT_MAX;
  for (int64_t key = 0; key < kAttentionBlock; key += kLanes) lanes = Larger(Load(scores + key), lanes);
  float most = lanes[0];
  SLUICE_UNROLL for (int i = 1; i < kLanes; ++i) most = lanes[i] > most ? lanes[i] : most;
  lanes = Vector{};
  for (int64_t key = 0; key < kAttentionBlock; key += kLanes) {
    const Vector weights = DecayingExp(Load(scores + key) - most);
    lanes += weights;
    Store(weights, scores + key);
  }
  float sum = 0;
  SLUICE_UNROLL for (int i = 0; i < kLanes; ++i) sum += lanes[i];
  statistics[0] = most;
  statistics[1] = sum;
}

// The group's queries from `row` on.
template <int kRows = kFewRows>
void AttendRows(const AttentionGeometry& geometry, const ScoreBlock& block, const FewQueries& few,
                int64_t row) {
  const int64_t rows = geometry.group * geometry.queries;
  const int64_t width = few.queries.pitch;
  const int64_t ahead = few.more_follow ? kAttentionBlock : 0;
  for (; row + kRows <= rows; row += kRows) {
    float scores[kRows][kAttentionBlock];
    for (int64_t key = 0; key < block.keys; key += kLanes)
      ScoreKeys({few.queries.data + row * width, width}, few.keys, key, block.keys, ahead, geometry.scale,
                scores);
    float* shares = few.shares + row * (width + kLanes);
    for (int i = 0; i < kRows; ++i) {
      for (int64_t key = block.keys; key < kAttentionBlock; ++key) scores[i][key] = -INFINITY;
      for (int64_t key = 0; block.seen_by != nullptr && key < block.keys; ++key) {
        if ((block.seen_by[key] >> (row + i) % geometry.queries & 1) == 0) scores[i][key] = -INFINITY;
      }
      WeighRow(scores[i], shares + i * (width + kLanes) + width);
    }
    SumValues(scores, few.values, block.keys, ahead, 0, width, shares);
  }
  if constexpr (kRows > 1) {
    if (row < rows) AttendRows<kRows - 1>(geometry, block, few, row);
  }
}

void AttendFew(const AttentionGeometry& geometry, const ScoreBlock& block, const FewQueries& few) {
  AttendRows(geometry, block, few, 0);
}

float Merge(FloatRows shares, int64_t count, int64_t width, float* y) {
  const auto share = [&](int64_t i) { return shares.data + i * shares.pitch; };
  float most = -FLT_MAX;
  for (int64_t i = 0; i < count; ++i) most = share(i)[width] > most ? share(i)[width] : most;
  for (int64_t column = 0; column < width; column += kLanes) Store(Vector{}, y + column);
  float sum = 0;
  for (int64_t i = 0; i < count; ++i) {
    const Vector decay = DecayingExp(Vector{} + (share(i)[width] - most));
    sum += decay[0] * share(i)[width + 1];
    for (int64_t column = 0; column < width; column += kLanes)
      Store(Load(y + column) + decay * Load(share(i) + column), y + column);
  }
  const float factor = sum == 0 ? 0 : 1 / sum;
  for (int64_t column = 0; column < width; column += kLanes) Store(Load(y + column) * factor, y + column);
  return most + logf(sum);
}

}  // namespace

constinit const AttentionLoops kAttentionLoops{Multiply,  TransposeBlock, Dots,      Weigh,
                                               Normalize, WeighGrad,      AttendFew, Merge};

}  // namespace sluice::cpu::SLUICE_ISA

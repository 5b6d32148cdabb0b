// What the attention kernels of both back ends share: sizes, addresses, masks and dropout's draws.
#pragma once

#include <cstdint>

#include "core/base/portable.h"
#include "kernels/shared/random.h"

namespace sluice {

struct KernelSpec;
struct TensorType;

// Of a [B,H,T,D] operand, in elements. Those of a row are adjacent.
struct HeadStrides {
  int64_t sample = 0;
  int64_t head = 0;
  int64_t row = 0;

  SLUICE_PORTABLE int64_t Offset(int64_t at_sample, int64_t at_head, int64_t at_row) const {
    return at_sample * sample + at_head * head + at_row * row;
  }
};

// A probability is kept if its draw is at least the threshold. Draws are uniform below this.
inline constexpr int32_t kDropoutDraws = 1 << 24;

struct AttentionDropout {
  int32_t threshold = 0;
  float gain = 1;  // Of those that are kept.
  uint64_t key = 0;
  // Where this rank's share lies in the whole.
  int64_t first_sample = 0;
  int64_t first_head = 0;
  int64_t all_heads = 0;
};

// A query's draws are a hash of start + key * stride. Philox makes these two, but would cost too much for
// each probability.
struct DropoutSeed {
  uint32_t start;
  uint32_t stride;
};

// `Word` is uint32_t, or a vector of them. The hash's constants are those of Chris Wellons's lowbias32.
template <typename Word>
SLUICE_PORTABLE Word DropoutDraw(Word start, Word stride, uint32_t key) {
  Word bits = start + stride * key;
  bits = (bits ^ bits >> 16) * 0x7feb352dU;
  bits = (bits ^ bits >> 15) * 0x846ca68bU;
  return bits >> 8;
}

// Those that are absent are null.
struct AttentionMasks {
  const int64_t* query_segments = nullptr;
  const int64_t* key_segments = nullptr;
  const int64_t* offsets = nullptr;
};

// Some queries, or some keys.
struct Reach {
  int64_t begin = 0;
  int64_t end = 0;

  SLUICE_PORTABLE int64_t Clamp(int64_t at) const { return at < begin ? begin : at < end ? at : end; }
  SLUICE_PORTABLE Reach Within(Reach outer) const { return {outer.Clamp(begin), outer.Clamp(end)}; }
};

// Beyond every key, but so near that sums of positions do not overflow.
inline constexpr int64_t kFarthestOffset = int64_t{1} << 60;
inline constexpr int64_t kWidestWindow = 2 * kFarthestOffset;

// Below, a `head` is one of the queries, and counts over all samples. Its key head is head / group.
struct AttentionGeometry {
  int64_t samples = 0;
  int64_t heads = 0;  // Of each sample.
  int64_t group = 1;  // The heads that share a key head.
  int64_t queries = 0;
  int64_t keys = 0;
  int64_t size = 0;
  float scale = 1;
  bool causal = false;
  int64_t window = kWidestWindow;
  AttentionDropout dropout;

  SLUICE_PORTABLE int64_t Offset(const HeadStrides& strides, int64_t head, int64_t row) const {
    return strides.Offset(head / heads, head % heads, row);
  }

  // The key at which a sample's first query stands.
  SLUICE_PORTABLE int64_t FirstPosition(const AttentionMasks& masks, int64_t sample) const {
    return masks.offsets == nullptr ? 0 : Reach{-queries, kFarthestOffset}.Clamp(masks.offsets[sample]);
  }
  // These two leave segments aside.
  SLUICE_PORTABLE Reach KeysSeenBy(Reach some, int64_t first_position) const {
    if (!causal) return {0, keys};
    return Reach{first_position + some.begin - window + 1, first_position + some.end}.Within({0, keys});
  }
  SLUICE_PORTABLE Reach QueriesSeeing(Reach some, int64_t first_position) const {
    if (!causal) return {0, queries};
    return Reach{some.begin - first_position, some.end - first_position + window - 1}.Within({0, queries});
  }

  // `step` may be null.
  SLUICE_PORTABLE uint64_t DropoutKey(const int64_t* step) const {
    return step == nullptr ? dropout.key : KeyAtStep(dropout.key, *step);
  }
  SLUICE_PORTABLE DropoutSeed SeedOf(uint64_t dropout_key, int64_t head, int64_t query) const {
    const int64_t whole_head =
        (dropout.first_sample + head / heads) * dropout.all_heads + dropout.first_head + head % heads;
    const RandomBlock<uint32_t> bits = Philox(dropout_key, whole_head * queries + query);
    return {bits.values[0], bits.values[1] | 1U};
  }
};

// The widest head that a GPU's warp keeps in its registers, where there are few queries.
inline constexpr int kWidestWarpHead = 256;

// Host code only. The spec is that of attention or of its gradient.
AttentionGeometry AttentionGeometryOf(const KernelSpec& spec);
HeadStrides HeadStridesOf(const TensorType& type);
// Whether this is a step of generation, whose queries would leave a block of them nearly empty.
bool HasFewQueries(const KernelSpec& spec);

}  // namespace sluice

// Scaled dot-product attention, which never stores the matrix of scores.
#pragma once

#include <cstdint>
#include <limits>
#include <optional>

#include "core/graph/graph.h"
#include "core/ops/ops.h"

namespace sluice::ops {

// q and y are [B,H,T,D], and k and v [B,G,S,D]: all f32, f16 or bf16, and computed in f32. Each has any
// layout with D innermost. y has that of q, and the gradient of an input that of the input. G divides H, and
// query head h has key head h / (H / G).
//
// A score is `scale` times the product of a query and a key that it sees. Query t of sample b stands at key
// t, or with `offsets` at key offsets[b] + t. If `causal` it sees no key after that one, and with a `window`
// only so many up to it. With `segments` it sees only keys whose id is its own. With `offsets`, what k and v
// hold after the last query's key never reaches a result, even if it is NaN.
//
// Each probability is dropped at the rate `dropout`, and the rest are divided by 1 - `dropout`. Whether one
// is dropped is a pure function (kernels/shared/attention_math.h) of `key`, the step, and its index in the
// whole [B,H,T,S]: that has `all_heads` heads, and this share of it begins at `first_sample` and
// `first_head`. With `local_draws` a kernel may draw in its own way, if the gradient of the same share does
// too.

struct AttentionAttrs {
  double scale = 1;
  bool causal = false;
  double dropout = 0;
  uint64_t key = 0;
  int64_t first_sample = 0;
  int64_t first_head = 0;
  int64_t all_heads = 0;
  std::optional<int64_t> window;
  bool segments = false;
  bool offsets = false;
  bool stacked = false;
  bool local_draws = false;
  Rounding rounding;
};

// (q, k, v, extras...) -> (y = dropout(softmax(scores)) v, f32 log_sums [B,H,T]).
// The log sums are ln(sum(exp(scores))), and pass no gradient back. For a query that sees no key they are
// -inf, and y is 0.
extern const OpDef kAttention;
// (q, k, v, y, log_sums, dy, extras...) -> (dq, dk, dv)
extern const OpDef kAttentionGrad;

// The numbers of the extra inputs, which are i64 and come in this order.
struct AttentionExtras {
  static constexpr size_t kAbsent = std::numeric_limits<size_t>::max();

  size_t query_segments = kAbsent;  // [B,T]
  size_t key_segments = kAbsent;    // [B,S]
  size_t offsets = kAbsent;         // [B]
  size_t step = kAbsent;            // A scalar, which dropout may have.
};
AttentionExtras AttentionExtrasOf(const KernelSpec& spec);

// If the Target `absorbs_neighbours`, q, k and v may be stacked in one row-major operand [B,T,3,H,D], and
// then so are their gradients. y then lies as [B,T,H,D]. That is `stacked`. This gives the
// spec an operand for each.
KernelSpec Unstacked(KernelSpec spec);

struct AttentionOptions {
  double scale = 1;
  bool causal = false;
  double dropout = 0;
  // With dropout: what keys its draws, as for kRandom.
  uint64_t key = 0;
  ValueId step = kNoValue;
  std::optional<int64_t> window;
  // Of any integer type.
  ValueId query_segments = kNoValue;
  ValueId key_segments = kNoValue;
  ValueId offsets = kNoValue;
};
// q is [B,H,T,D]; k and v are [B,G,S,D]. The result is [B,H,T,D].
ValueId Attention(Graph& graph, ValueId q, ValueId k, ValueId v, const AttentionOptions& options);

}  // namespace sluice::ops

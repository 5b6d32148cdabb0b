// Scaled dot-product attention, which never stores the matrix of scores.
#pragma once

#include <cstdint>

#include "core/graph/graph.h"
#include "core/ops/ops.h"

namespace sluice::ops {

// q and y are [B,H,T,D], and k and v [B,H,S,D]: all f32, f16 or bf16, and computed in f32. Each has any
// layout with D innermost. y has that of q, and the gradient of an input that of the input.
//
// A score is `scale` times the product of a query and a key. If `causal`, query t sees only keys 0 to t.
// Each probability is dropped at the rate `dropout`, and the rest are divided by 1 - `dropout`. Whether one
// is dropped is a pure function (kernels/shared/attention_math.h) of `key`, the step, and its index in the
// whole [B,H,T,S]: that has `all_heads` heads, and this share of it begins at `first_sample` and
// `first_head`.

struct AttentionAttrs {
  double scale = 1;
  bool causal = false;
  double dropout = 0;
  uint64_t key = 0;
  int64_t first_sample = 0;
  int64_t first_head = 0;
  int64_t all_heads = 0;
  bool stacked = false;
  Rounding rounding;
};

// (q, k, v, optional i64 scalar step) -> (y = dropout(softmax(scores)) v, f32 log_sums [B,H,T]).
// The log sums are ln(sum(exp(scores))), and pass no gradient back. With no keys they are -inf, and y is 0.
extern const OpDef kAttention;
// (q, k, v, y, log_sums, dy, optional step) -> (dq, dk, dv)
extern const OpDef kAttentionGrad;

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
};
// q is [B,H,T,D]; k and v are [B,H,S,D]. The result is [B,H,T,D].
ValueId Attention(Graph& graph, ValueId q, ValueId k, ValueId v, const AttentionOptions& options);

}  // namespace sluice::ops

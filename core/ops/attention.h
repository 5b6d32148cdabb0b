// Scaled dot-product attention, which never stores the matrix of scores.
#pragma once

#include <cstdint>

#include "core/graph.h"

namespace sluice::ops {

extern const OpDef kAttention;
extern const OpDef kAttentionGrad;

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

#include "core/ops/attention.h"

namespace sluice::ops {
// Not built.
const OpDef kAttention{.name = "attention"};
const OpDef kAttentionGrad{.name = "attention_grad"};
ValueId Attention(Graph& graph, ValueId, ValueId, ValueId, const AttentionOptions&) {
  graph.Fail(absl::UnimplementedError("not built"));
  return kNoValue;
}
}  // namespace sluice::ops

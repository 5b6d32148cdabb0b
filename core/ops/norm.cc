#include "core/ops/norm.h"

namespace sluice::ops {
// Not built.
const OpDef kRowNorm{.name = "row_norm"};
const OpDef kRowNormGrad{.name = "row_norm_grad"};
ValueId LayerNorm(Graph& graph, ValueId, ValueId, ValueId, double) {
  graph.Fail(absl::UnimplementedError("not built"));
  return kNoValue;
}
ValueId RmsNorm(Graph& graph, ValueId, ValueId, double) {
  graph.Fail(absl::UnimplementedError("not built"));
  return kNoValue;
}
}  // namespace sluice::ops

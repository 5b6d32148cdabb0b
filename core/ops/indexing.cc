#include "core/ops/rules.h"

namespace sluice::ops {

const OpDef kConcat{.name = "concat"};
const OpDef kGather{.name = "gather"};
const OpDef kScatter{.name = "scatter"};
const OpDef kCumSum{.name = "cumsum"};
ValueId Concat(Graph& graph, const ValueIds&, int64_t) {
  graph.Fail(Failed("not built"));
  return kNoValue;
}
ValueId Gather(Graph& graph, ValueId, ValueId, int64_t) {
  graph.Fail(Failed("not built"));
  return kNoValue;
}
ValueId Scatter(Graph& graph, ValueId, ValueId, ValueId, int64_t, Combine) {
  graph.Fail(Failed("not built"));
  return kNoValue;
}
ValueId CumSum(Graph& graph, ValueId, int64_t, bool, bool) {
  graph.Fail(Failed("not built"));
  return kNoValue;
}

}  // namespace sluice::ops

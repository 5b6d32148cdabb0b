#include "core/ops/rules.h"

namespace sluice::ops {

const OpDef kGridSample{.name = "grid_sample"};
const OpDef kGridSampleGrad{.name = "grid_sample_grad"};
ValueId GridSample(Graph& graph, ValueId, ValueId, const GridSampleOptions&) {
  graph.Fail(Failed("not built"));
  return kNoValue;
}
ValueId AffineGrid(Graph& graph, ValueId, const Shape&, bool) {
  graph.Fail(Failed("not built"));
  return kNoValue;
}

}  // namespace sluice::ops

// Ranks that each compute the whole of a value never compare it. If they rounded differently, their copies of
// a weight would drift apart.
#include "core/ops/ops.h"
#include "scheduler/sharding/passes.h"

namespace sluice {
namespace {

bool IsReplicated(const Graph& graph, const Node& node, const Mesh& mesh) {
  const Sharding& sharding = graph.info(node.outputs[0]).sharding;
  const auto along = [&](size_t axis) { return mesh.size(axis) > 1 && sharding[axis].broadcast(); };
  return along(kDataAxis) || along(kExpertAxis) || along(kContextAxis) || along(kTensorAxis) ||
         (mesh.size(kStageAxis) > 1 && node.origin.stage == kEveryStage);
}

}  // namespace

void MarkRepeatable(Graph& graph, const CompileOptions& options) {
  if (!options.target->properties().results_vary || !graph.status().ok()) return;
  const Mesh mesh = options.strategy.mesh();
  for (Node& node : graph.nodes) {
    if (node.attrs.Has<ops::Rounding>() && (options.deterministic || IsReplicated(graph, node, mesh)))
      node.attrs.As<ops::Rounding>().repeatable = true;
    // Such as a row-parallel layer's bias gradient, which must stay out of that rank's own product.
    if (node.op == &ops::kReduceSum && node.origin.role == Role::kBackward &&
        (mesh.fixed_shares() || IsReplicated(graph, node, mesh)))
      node.attrs.As<ops::ReduceAttrs>().replicated = true;
  }
}

}  // namespace sluice

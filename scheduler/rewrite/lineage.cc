#include "scheduler/rewrite/lineage.h"

namespace sluice {

std::vector<Lineage> LineageOf(const Graph& graph) {
  std::vector<Lineage> lineage(graph.value_count());
  for (const GraphInput& input : graph.inputs) lineage[input.value].samples = true;
  for (const Variable& variable : graph.variables)
    lineage[variable.value].weights = variable.kind != Variable::Kind::kOptimizer;
  for (const Node& node : graph.nodes) {
    Lineage all{.samples = node.origin.synthetic};
    for (const ValueId input : node.inputs) {
      all.weights |= lineage[input].weights;
      all.samples |= lineage[input].samples;
    }
    for (const ValueId output : node.outputs) lineage[output] = all;
  }
  return lineage;
}

}  // namespace sluice

#include <numeric>

#include "scheduler/rewrite/passes.h"

namespace sluice {

void Decompose(Graph& graph, const Target& target) {
  // What takes each value's place. A decomposition's own values are not in it.
  ValueIds replacement(graph.value_count());
  std::iota(replacement.begin(), replacement.end(), 0);
  bool expanded = false;
  for (Node& node : std::exchange(graph.nodes, {})) {
    for (ValueId& input : node.inputs) input = replacement[input];
    if (node.op->decomposition == nullptr || target.HasKernel(graph.SpecOf(node))) {
      graph.nodes.push_back(std::move(node));
      continue;
    }
    graph.origin = node.origin;
    const ValueIds results = node.op->decomposition(graph, node);
    if (!graph.status().ok()) return;
    for (size_t i = 0; i < results.size(); ++i) replacement[node.outputs[i]] = results[i];
    expanded = true;
  }
  graph.origin = {};
  for (ValueId* result : graph.Results()) *result = replacement[*result];
  // Those may have decompositions in turn.
  if (expanded) Decompose(graph, target);
}

}  // namespace sluice

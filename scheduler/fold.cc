#include <algorithm>

#include "scheduler/passes.h"

namespace sluice {
namespace {

// How much larger than its inputs a folded node's outputs may be.
constexpr int64_t kMaxGrowthBytes = int64_t{1} << 20;

int64_t BytesOf(const Graph& graph, const ValueIds& values) {
  int64_t bytes = 0;
  for (const ValueId value : values) bytes += graph.info(value).type.bytes();
  return bytes;
}

}  // namespace

void Fold(Graph& graph) {
  std::vector<bool> constant(graph.value_count());
  for (const GraphConstant& literal : graph.constants) constant[literal.value] = true;
  for (const Variable& variable : graph.variables) constant[variable.value] = variable.updated == kNoValue;
  for (Node& node : graph.nodes) {
    // Ranks fold their own graphs apart, and must not come to differ on when a collective runs.
    if (node.op->kind != OpKind::kCollective &&
        std::ranges::all_of(node.inputs, [&](ValueId input) { return constant[input]; }) &&
        BytesOf(graph, node.outputs) <= BytesOf(graph, node.inputs) + kMaxGrowthBytes) {
      node.origin.rate = Rate::kOnce;
    }
    for (const ValueId output : node.outputs)
      constant[output] = node.origin.rate == Rate::kOnce && !node.origin.synthetic;
  }
}

}  // namespace sluice

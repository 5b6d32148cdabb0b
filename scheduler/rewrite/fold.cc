#include <algorithm>
#include <optional>
#include <set>

#include "scheduler/rewrite/passes.h"

namespace sluice {
namespace {

// How much larger a folded node's outputs may be than the constants and variables that they come from. Since
// that is measured from the sources, a chain of nodes cannot grow by this much at each link.
constexpr int64_t kMaxGrowthBytes = int64_t{1} << 20;

// What a constant value comes from, and how many of those bytes can have reached it: a slice passes on few.
struct Sources {
  std::set<ValueId> values;
  int64_t bytes = 0;
};

template <typename Values>
int64_t BytesOf(const Graph& graph, const Values& values) {
  int64_t bytes = 0;
  for (const ValueId value : values) bytes += graph.info(value).type.bytes();
  return bytes;
}

}  // namespace

void Fold(Graph& graph) {
  std::vector<std::optional<Sources>> sources(graph.value_count());  // For the values that are constant.
  const auto add_source = [&](ValueId value) {
    sources[value] = Sources{{value}, graph.info(value).type.bytes()};
  };
  for (const GraphConstant& literal : graph.constants) add_source(literal.value);
  for (const Variable& variable : graph.variables) {
    if (variable.updated == kNoValue) add_source(variable.value);
  }
  for (Node& node : graph.nodes) {
    if (node.origin.synthetic || node.origin.transient ||
        !std::ranges::all_of(node.inputs, [&](ValueId input) { return sources[input].has_value(); })) {
      continue;
    }
    Sources all;
    for (const ValueId input : node.inputs) {
      all.values.insert(sources[input]->values.begin(), sources[input]->values.end());
      all.bytes += sources[input]->bytes;
    }
    all.bytes = std::min(all.bytes, BytesOf(graph, all.values));
    // Ranks fold their own graphs apart, and must not come to differ on when a collective runs.
    if (node.op->kind != OpKind::kCollective && BytesOf(graph, node.outputs) <= all.bytes + kMaxGrowthBytes) {
      node.origin.rate = Rate::kOnce;
    }
    if (node.origin.rate != Rate::kOnce) continue;
    for (const ValueId output : node.outputs)
      sources[output] = Sources{all.values, std::min(all.bytes, graph.info(output).type.bytes())};
  }
}

}  // namespace sluice

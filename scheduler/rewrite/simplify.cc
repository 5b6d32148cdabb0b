#include <algorithm>
#include <numeric>
#include <ranges>
#include <unordered_map>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "core/ops/build.h"
#include "core/ops/collectives.h"
#include "core/ops/given_gradient.h"
#include "scheduler/rewrite/passes.h"

namespace sluice {

void RemoveDeadCode(Graph& graph) {
  std::vector<bool> live(graph.value_count());
  for (const ValueId result : graph.ResultValues()) live[result] = true;
  std::vector<bool> live_ops(graph.given_gradients.size());
  // A send has no outputs, but another rank waits for it.
  const auto dead = [&](const Node& node) {
    return node.op != &ops::kExchange &&
           std::ranges::none_of(node.outputs, [&](ValueId output) { return live[output]; });
  };
  for (const Node& node : std::views::reverse(graph.nodes)) {
    // A user's gradient may read an input that the op itself does not.
    if (node.op == &ops::kOpInput && live_ops[node.attrs.As<ops::MarkAttrs>().op])
      live[node.outputs[0]] = true;
    if (dead(node)) continue;
    if (node.op == &ops::kOpResult) live_ops[node.attrs.As<ops::MarkAttrs>().op] = true;
    for (const ValueId input : node.inputs) live[input] = true;
  }
  std::erase_if(graph.nodes, dead);
  std::erase_if(graph.constants, [&](const GraphConstant& constant) { return !live[constant.value]; });
}

void Simplify(Graph& graph) {
  ValueIds replacement(graph.value_count());
  std::iota(replacement.begin(), replacement.end(), 0);
  // Every op is a pure function of this key: even random ones, whose draws differ by an attribute.
  std::unordered_map<std::string, const Node*> first_with_key;
  for (Node& node : graph.nodes) {
    for (ValueId& input : node.inputs) input = replacement[input];
    if (node.op->kind == OpKind::kReshard) continue;
    if (ops::SoleScalarOp(graph, node) == ScalarOp::kInput) {
      replacement[node.outputs[0]] = node.inputs[0];
      continue;
    }
    const std::string key =
        absl::StrCat(node.op->name, " ", absl::StrJoin(node.inputs, ","), " ", ToString(node.attrs), " ",
                     static_cast<int>(node.origin.rate), " ", node.origin.stage);
    const Node& first = *first_with_key.try_emplace(key, &node).first->second;
    for (size_t i = 0; i < node.outputs.size(); ++i) replacement[node.outputs[i]] = first.outputs[i];
  }
  for (ValueId* result : graph.Results()) *result = replacement[*result];
  RemoveDeadCode(graph);
}

}  // namespace sluice

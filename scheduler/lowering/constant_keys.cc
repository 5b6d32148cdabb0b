#include "scheduler/lowering/constant_keys.h"

#include "absl/strings/str_cat.h"
#include "core/base/hash.h"
#include "core/plan/plan.h"

namespace sluice {

std::vector<uint64_t> ConstantKeys(const Graph& graph) {
  std::vector<uint64_t> keys(graph.value_count(), kUnsharedKey);
  for (const Variable& variable : graph.variables)
    keys[variable.value] = StableHash("variable " + variable.name);
  for (const auto& [value, tensor] : graph.constants) {
    keys[value] = StableHash({static_cast<const char*>(tensor.data()), static_cast<size_t>(tensor.bytes())},
                             StableHash(ToString(graph.type(value))));
  }
  for (const Node& node : graph.nodes) {
    // What a collective gives depends on the other ranks' graphs too.
    bool shared = node.origin.rate == Rate::kOnce && node.op->kind != OpKind::kCollective;
    std::string recipe;
    for (const ValueId input : node.inputs) {
      shared = shared && keys[input] != kUnsharedKey;
      absl::StrAppend(&recipe, keys[input], " ");
    }
    if (!shared) continue;
    recipe += ToString(graph.SpecOf(node));
    for (size_t i = 0; i < node.outputs.size(); ++i)
      keys[node.outputs[i]] = StableHash(absl::StrCat(i, " ", recipe));
  }
  return keys;
}

}  // namespace sluice

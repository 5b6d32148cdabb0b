// A library draws attention's dropout by the index in a rank's share. So the gradient finds the same mask
// only if it has the same share, which placement does not promise: it may split that of a replicated
// attention.
#include <algorithm>
#include <map>

#include "core/ops/attention.h"
#include "scheduler/sharding/passes.h"

namespace sluice {

void AllowLocalDraws(Graph& graph, const CompileOptions& options) {
  if (!options.target->properties().results_vary || !graph.status().ok()) return;
  std::map<uint64_t, std::vector<Node*>> by_key;
  for (Node& node : graph.nodes) {
    const bool attends = node.op == &ops::kAttention || node.op == &ops::kAttentionGrad;
    if (attends && node.attrs.As<ops::AttentionAttrs>().dropout != 0)
      by_key[node.attrs.As<ops::AttentionAttrs>().key].push_back(&node);
  }
  const auto share_of = [&](const Node* node) {
    return std::pair(graph.info(node->outputs[0]).sharding, node->attrs.As<ops::Rounding>().repeatable);
  };
  for (const auto& [key, nodes] : by_key) {
    const bool alike = std::ranges::count(nodes, share_of(nodes[0]), share_of) == std::ssize(nodes);
    for (Node* node : nodes) node->attrs.As<ops::AttentionAttrs>().local_draws = alike;
  }
}

}  // namespace sluice

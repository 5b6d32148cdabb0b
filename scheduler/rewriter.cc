#include "scheduler/rewriter.h"

namespace sluice {

Rewriter::Rewriter(Graph& graph) : graph_(graph), producers_(graph.Producers()) {
  for (const std::vector<int>& readers : graph.Consumers())
    readers_.emplace_back(readers.begin(), readers.end());
}

std::optional<int> Rewriter::SoleReader(ValueId value) const {
  const std::set<int>& all = readers_[value];
  if (all.size() != 1 || all.contains(Graph::kResult)) return std::nullopt;
  return *all.begin();
}

void Rewriter::Replace(int index, Node replacement) {
  Node& node = graph_.nodes[index];
  for (const ValueId input : node.inputs) readers_[input].erase(index);
  node = std::move(replacement);
  for (const ValueId input : node.inputs) readers_[input].insert(index);
  for (const ValueId output : node.outputs) producers_[output] = index;
}

void Rewriter::Finish() {
  std::erase_if(graph_.nodes, [](const Node& node) { return node.op == nullptr; });
}

}  // namespace sluice

// Editing a graph's nodes in place, while keeping track of who makes and who reads each value.
#pragma once

#include <optional>
#include <set>
#include <vector>

#include "core/graph.h"

namespace sluice {

// Nodes are known by their indices, which hold until Finish.
class Rewriter {
 public:
  explicit Rewriter(Graph& graph);

  Graph& graph() const { return graph_; }
  const Node& node(int index) const { return graph_.nodes[index]; }
  // -1 for an input, a constant or a variable.
  int producer(ValueId value) const { return producers_[value]; }
  const std::set<int>& readers(ValueId value) const { return readers_[value]; }
  // The node that reads `value`, if just one does and it is no result.
  std::optional<int> SoleReader(ValueId value) const;

  // The new node's inputs must be made before `index`, and its outputs read after it.
  void Replace(int index, Node replacement);
  // Leaves a node with no op until Finish.
  void Erase(int index) { Replace(index, {}); }
  void Finish();

 private:
  Graph& graph_;
  std::vector<int> producers_;
  std::vector<std::set<int>> readers_;
};

}  // namespace sluice

// Editing a graph's nodes in place, while keeping track of who makes and who reads each value.
#pragma once

#include <functional>
#include <optional>
#include <set>
#include <vector>

#include "core/graph/graph.h"

namespace sluice {

// Whether two nodes run as often as each other, in one part of a step.
inline bool RunTogether(const Origin& a, const Origin& b) {
  return a.rate == b.rate && a.role == b.role && a.micro_batch == b.micro_batch;
}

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
  // Whether no step changes it. For a node's output, Fold must have found that.
  bool IsConstant(ValueId value) const;

  void Replace(int index, Node replacement);
  // Leaves a node with no op until Finish.
  void Erase(int index) { Replace(index, {}); }
  // Erases a node of one output, whose readers get `value` instead.
  void Bypass(int index, ValueId value);
  // Returns what `build` does. The nodes that it adds to the graph come from node `index`, and go before it.
  ValueId Insert(int index, Rate rate, const std::function<ValueId()>& build);
  // Keeps the nodes' order, except that one which reads a later node's output waits for it.
  void Finish();

 private:
  Graph& graph_;
  std::vector<int> producers_;
  std::vector<std::set<int>> readers_;
  std::vector<int> places_;  // For each node, its index or that of the node which it was inserted for.
  std::set<ValueId> constant_sources_;
};

// Nodes that are to go right after the producer of a value that the graph has now.
class Followers {
 public:
  explicit Followers(Graph& graph) : graph_(graph), of_value_(graph.value_count()) {}

  std::vector<Node>& After(ValueId value) { return of_value_[value]; }
  void Insert();

 private:
  Graph& graph_;
  std::vector<std::vector<Node>> of_value_;
};

}  // namespace sluice

// Which values share memory, and the order that this forces on nodes.
#pragma once

#include <vector>

#include "core/graph/graph.h"

namespace sluice {

// A view shares the memory of the value that it views; the value that is no view is the root.
class Storage {
 public:
  explicit Storage(const Graph& graph);

  ValueId root(ValueId value) const { return roots_[value]; }
  // The index of the node that writes this value's memory, or -1 for an input, constant or variable.
  int writer(ValueId value) const { return producers_[root(value)]; }
  // The nodes, other than views, that read this value's memory: in order, once for each operand.
  const std::vector<int>& readers(ValueId value) const { return readers_[root(value)]; }

 private:
  ValueIds roots_;
  std::vector<int> producers_;
  std::vector<std::vector<int>> readers_;
};

// For each node, those that must run before it: its inputs' producers, and the readers of the variables that
// it overwrites.
std::vector<std::vector<int>> Dependencies(const Graph& graph);

// Whether the kernel may write this output over the memory that all these inputs are in.
bool MayOverwrite(const OpDef& op, const KernelSpec& spec, size_t output, const std::vector<size_t>& inputs);

}  // namespace sluice

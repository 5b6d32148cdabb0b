#include "scheduler/lowering/storage.h"

#include <algorithm>
#include <numeric>

namespace sluice {

Storage::Storage(const Graph& graph)
    : roots_(graph.value_count()), producers_(graph.Producers()), readers_(graph.value_count()) {
  std::iota(roots_.begin(), roots_.end(), 0);
  for (size_t index = 0; index < graph.nodes.size(); ++index) {
    const Node& node = graph.nodes[index];
    if (node.op->kind == OpKind::kView) {
      roots_[node.outputs[0]] = root(node.inputs[0]);
      continue;
    }
    for (const ValueId input : node.inputs) readers_[root(input)].push_back(static_cast<int>(index));
  }
  for (const ValueId result : graph.ResultValues()) readers_[root(result)].push_back(Graph::kResult);
}

std::vector<std::vector<int>> Dependencies(const Graph& graph) {
  std::vector<std::vector<int>> dependencies(graph.nodes.size());
  const std::vector<int> producers = graph.Producers();
  for (size_t index = 0; index < graph.nodes.size(); ++index) {
    const Node& node = graph.nodes[index];
    for (const ValueId input : node.inputs) dependencies[index].push_back(producers[input]);
  }
  const Storage storage(graph);
  for (const Variable& variable : graph.variables) {
    if (variable.updated == kNoValue) continue;
    const int writer = storage.writer(variable.updated);
    for (const int reader : storage.readers(variable.value)) {
      if (reader != writer) dependencies[writer].push_back(reader);
    }
  }
  for (std::vector<int>& before : dependencies) std::erase(before, -1);
  return dependencies;
}

bool MayOverwrite(const OpDef& op, const KernelSpec& spec, size_t output, const std::vector<size_t>& inputs) {
  const std::vector<InPlace> allowed = op.in_place == nullptr ? std::vector<InPlace>() : op.in_place(spec);
  return std::ranges::all_of(inputs, [&](size_t input) {
    return spec.inputs[input] == spec.outputs[output] && std::ranges::any_of(allowed, [&](InPlace pair) {
             return pair.output == output && pair.input == input;
           });
  });
}

}  // namespace sluice

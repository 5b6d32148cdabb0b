#include <algorithm>
#include <set>

#include "core/ops/build.h"
#include "core/ops/collectives.h"
#include "scheduler/lowering/passes.h"
#include "scheduler/lowering/storage.h"

namespace sluice {
namespace {

ValueId CopyOf(Graph& graph, ValueId value) {
  const TensorType type = graph.type(value);
  // Batch norm's moments, which are row-major. Expressions have no f64, but a slice moves any type.
  if (type.dtype == DType::kF64) return ops::Slice(graph, value, Shape(type.shape.size(), 0), type.shape);
  return ops::Copy(graph, value, type.layout);
}

// Whether a kernel writes the value each time that its reader runs, so that we can choose where.
bool IsFresh(const std::vector<Node>& nodes, const Storage& storage, ValueId value, Rate rate) {
  const int writer = storage.writer(value);
  return writer >= 0 && nodes[writer].op->kind == OpKind::kKernel && nodes[writer].origin.rate == rate;
}

// An all-reduce destroys its input. It works in the arena, so a result that must last is copied out.
void IsolateCollectives(Graph& graph) {
  const Storage storage(graph);
  std::vector<bool> shared;
  shared.reserve(graph.nodes.size());
  for (const Node& node : graph.nodes) {
    shared.push_back(node.op == &ops::kAllReduce &&
                     (!IsFresh(graph.nodes, storage, node.inputs[0], node.origin.rate) ||
                      storage.readers(node.inputs[0]).size() > 1));
  }
  std::vector<Node> nodes = std::exchange(graph.nodes, {});
  for (size_t index = 0; index < nodes.size(); ++index) {
    Node& node = nodes[index];
    if (node.op != &ops::kAllReduce) {
      graph.nodes.push_back(std::move(node));
      continue;
    }
    graph.origin = node.origin;
    if (shared[index]) node.inputs[0] = CopyOf(graph, node.inputs[0]);
    const ValueId output = node.outputs[0];
    if (node.origin.rate == Rate::kOnce) node.outputs[0] = graph.NewValue(graph.type(output));
    graph.nodes.push_back(node);
    if (node.outputs[0] == output) continue;
    CopyOf(graph, node.outputs[0]);
    graph.nodes.back().outputs = {output};
  }
}

// Each result is written to a place of its own: an output's slot, or a variable's storage.
void IsolateResults(Graph& graph) {
  const Storage storage(graph);
  std::set<ValueId> claimed;
  const auto isolate = [&](const std::string& name, ValueId& result) {
    graph.origin = {.scope = name, .role = Role::kUpdate};
    if (!IsFresh(graph.nodes, storage, result, Rate::kStep) || !claimed.insert(storage.root(result)).second) {
      result = CopyOf(graph, result);
    }
  };
  for (Variable& variable : graph.variables) {
    if (variable.updated == kNoValue) continue;
    const int writer = storage.writer(variable.updated);
    const bool gathered = writer >= 0 && graph.nodes[writer].op == &ops::kAllGather &&
                          graph.nodes[writer].origin.rate == Rate::kStep;
    if (!gathered || !claimed.insert(storage.root(variable.updated)).second)
      isolate(variable.name, variable.updated);
  }
  for (GraphOutput& output : graph.outputs) isolate(output.name, output.value);
}

bool CanUpdateInPlace(const Graph& graph, const Storage& storage, const Variable& variable) {
  const int writer = storage.writer(variable.updated);
  if (std::ranges::any_of(storage.readers(variable.value), [&](int reader) { return reader > writer; }))
    return false;
  const Node& node = graph.nodes[writer];
  std::vector<size_t> old_value;
  for (size_t i = 0; i < node.inputs.size(); ++i) {
    if (storage.root(node.inputs[i]) == variable.value) old_value.push_back(i);
  }
  const auto output = std::ranges::find(node.outputs, storage.root(variable.updated)) - node.outputs.begin();
  return MayOverwrite(*node.op, graph.SpecOf(node), output, old_value);
}

// A next value that is made while the old one is still needed waits in a buffer until the step's end.
void DelayUpdates(Graph& graph) {
  const Storage storage(graph);
  for (Variable& variable : graph.variables) {
    if (variable.updated == kNoValue || CanUpdateInPlace(graph, storage, variable)) continue;
    graph.origin = {.scope = variable.name, .role = Role::kUpdate};
    variable.updated = CopyOf(graph, variable.updated);
  }
}

}  // namespace

void InsertCopies(Graph& graph) {
  IsolateCollectives(graph);
  IsolateResults(graph);
  DelayUpdates(graph);
}

}  // namespace sluice

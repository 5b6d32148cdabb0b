// A model sees its parameters as f32, through a cast. That cast moves down past views and slices, and then
// into the product that reads it. Where it must remain, it is transient: neither folded, nor kept for the
// backward pass.
#include <map>
#include <set>

#include "core/ops/build.h"
#include "core/ops/ops.h"
#include "scheduler/rewrite/passes.h"
#include "scheduler/rewrite/precision.h"

namespace sluice {
namespace {

void OfferToProduct(const Graph& graph, const Target& target, ValueId weights, Node& product) {
  Node mixed = product;
  mixed.inputs[1] = weights;
  mixed.attrs.As<ops::Rounding>().f32_result = true;
  const KernelSpec spec = graph.SpecOf(mixed);
  if (spec.op->infer(spec).ok() && target.HasKernel(spec)) product = std::move(mixed);
}

}  // namespace

void ReadWeightsAsStored(Graph& graph, const Target& target) {
  std::set<ValueId> stored;             // Such variables, and their views.
  std::map<ValueId, ValueId> original;  // Of each cast of one.
  for (const Variable& variable : graph.variables) {
    const TensorType type = graph.type(variable.value);
    if (variable.kind == Variable::Kind::kParameter && variable.updated == kNoValue &&
        type.dtype != DType::kF32 && type.rank() > 1)
      stored.insert(variable.value);
  }
  if (stored.empty()) return;
  for (Node& node : std::exchange(graph.nodes, {})) {
    const ValueId first = node.inputs.empty() ? kNoValue : node.inputs[0];
    const bool moves =
        node.inputs.size() == 1 && (node.op->kind != OpKind::kKernel || node.op == &ops::kSlice);
    const bool casts = SourceOfCast(graph, node) != kNoValue;
    graph.origin = node.origin;
    if ((moves || casts) && original.contains(first)) {
      const ValueId source = moves ? graph.Add(*node.op, {original[first]}, node.attrs) : original[first];
      original[node.outputs[0]] = source;
      graph.origin.transient = true;
      const DType dtype = graph.type(node.outputs[0]).dtype;
      ops::Map(graph, {source},
               [&](const ops::Scalars& x) { return x[0].dtype() == dtype ? x[0] : Cast(x[0], dtype); });
      graph.nodes.back().outputs = node.outputs;
      continue;
    }
    if (moves && stored.contains(first)) stored.insert(node.outputs[0]);
    if (casts && stored.contains(first)) {
      original[node.outputs[0]] = first;
      node.origin.transient = true;
    }
    if ((node.op == &ops::kMatMul || node.op == &ops::kRoutedMatMul) &&
        graph.type(first).dtype == DType::kF32 && original.contains(node.inputs[1]))
      OfferToProduct(graph, target, original[node.inputs[1]], node);
    graph.nodes.push_back(std::move(node));
  }
  graph.origin = {};
  RemoveDeadCode(graph);
}

}  // namespace sluice

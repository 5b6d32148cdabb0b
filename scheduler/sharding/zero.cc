// ZeRO is a few pins on the data axis. The optimizer's state and its update follow from the gradient's.
#include <algorithm>
#include <optional>
#include <ranges>

#include "core/ops/collectives.h"
#include "scheduler/rewrite/lineage.h"
#include "scheduler/rewrite/rewriter.h"
#include "scheduler/sharding/axis_placer.h"
#include "scheduler/sharding/passes.h"
#include "scheduler/training/passes.h"

namespace sluice {
namespace {

// The split that leaves the first rank the smallest part, among the axes that tensor parallelism has left.
Placement ShardOf(const ValueInfo& weight, int ranks) {
  if (weight.sharding[kDataAxis].split()) return weight.sharding[kDataAxis];
  const Placement taken = weight.sharding[kTensorAxis];
  Placement best;
  double least = 1;
  for (int64_t dim = 0; dim < weight.type.rank(); ++dim) {
    const int64_t size = weight.type.shape[dim];
    if (size == 0 || SplitOneDimension(taken, Placement::Split(dim))) continue;
    const double part = static_cast<double>(CeilDiv(size, ranks)) / static_cast<double>(size);
    // An outer axis travels without a copy, which is worth a little unevenness.
    if (part >= least * (best.split() ? 0.95 : 1)) continue;
    best = Placement::Split(dim);
    least = part;
  }
  return best;
}

std::optional<Placement> DataPinOf(const Node& node) {
  const std::optional<ops::Pinning> pin = ops::PinningOf(node);
  return pin && pin->mesh_axis == kDataAxis ? std::optional(pin->value) : std::nullopt;
}

// A weight is gathered for each of its readers, and for each micro-batch, so that it is never whole for long.
// Nor is what follows from it alone.
void GatherBeforeUse(Graph& graph, std::vector<bool> sharded) {
  const std::vector<Lineage> lineage = LineageOf(graph);
  std::vector<bool> gathered(graph.value_count());
  for (Node& node : std::exchange(graph.nodes, {})) {
    const bool unary = node.inputs.size() == 1 && node.outputs.size() == 1;
    // Casting first halves the traffic.
    if (unary && sharded[node.inputs[0]] && node.attrs.Has<Expr>() &&
        graph.shape(node.inputs[0]) == graph.shape(node.outputs[0]) &&
        graph.type(node.outputs[0]).bytes() <= graph.type(node.inputs[0]).bytes()) {
      sharded[node.outputs[0]] = true;
    } else if (!DataPinOf(node)) {
      node.origin.transient =
          lineage[node.outputs[0]].weights_alone() &&
          std::ranges::any_of(node.inputs, [&](ValueId input) { return sharded[input] || gathered[input]; });
      for (const ValueId output : node.outputs) gathered[output] = node.origin.transient;
      graph.origin = node.origin;
      graph.origin.transient = true;
      for (ValueId& input : node.inputs) {
        if (sharded[input]) input = ops::Pin(graph, input, {kDataAxis, Placement::Broadcast()});
      }
    }
    graph.nodes.push_back(std::move(node));
  }
}

}  // namespace

void ShardParameters(Graph& graph, const Strategy& strategy, const VariableHomes& homes) {
  if (strategy.data == 1) return;
  std::vector<std::optional<Placement>> pinned(graph.value_count());
  // Also from behind pins on the other axes.
  for (const Node& node : std::views::reverse(graph.nodes)) {
    if (node.op != &ops::kPin) continue;
    if (const auto pin = DataPinOf(node) ? DataPinOf(node) : pinned[node.outputs[0]])
      pinned[node.inputs[0]] = pin;
  }
  std::vector<bool> sharded(graph.value_count());
  for (const Variable& variable : graph.variables) {
    if (variable.kind != Variable::Kind::kParameter) continue;
    ValueInfo& weight = graph.info(variable.value);
    Placement& stored = weight.sharding[kDataAxis];
    const std::optional<Placement> pin = pinned[variable.value];
    const Placement taken = weight.sharding[kTensorAxis];
    if (!homes.contains(variable.name)) {
      if (pin && !SplitOneDimension(taken, *pin)) stored = *pin;
      if (!pin && strategy.shard == Shard::kParameters) stored = ShardOf(weight, strategy.data);
    }
    sharded[variable.value] = stored.split() && !pin;
  }
  GatherBeforeUse(graph, std::move(sharded));
}

void ShardGradients(Graph& graph, const Strategy& strategy, std::vector<ParameterGradient>& gradients) {
  if (strategy.data == 1 || strategy.shard == Shard::kNone) return;
  // Right after each gradient, so that it is sent while the backward pass goes on.
  Followers pins(graph);
  for (auto& [index, gradient] : gradients) {
    const Variable& variable = graph.variables[index];
    const ValueInfo weight = graph.info(variable.value);
    const Placement shard = ShardOf(weight, strategy.data);
    if (!shard.split()) continue;
    graph.origin = {.scope = variable.name, .role = Role::kUpdate, .stage = variable.stage};
    std::vector<Node>& chain = pins.After(gradient);
    const auto pin = [&, &value = gradient](size_t axis, Placement placement) {
      value = ops::Pin(graph, value, {axis, placement});
      chain.push_back(std::move(graph.nodes.back()));
      graph.nodes.pop_back();
    };
    // At the first level the micro-batches are added up whole, and sent once.
    if (strategy.shard == Shard::kOptimizer) pin(kMicroAxis, Placement::Broadcast());
    pin(kTensorAxis, weight.sharding[kTensorAxis]);
    pin(kDataAxis, shard);
  }
  pins.Insert();
}

}  // namespace sluice

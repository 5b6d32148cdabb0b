// ZeRO is a few pins on the axes that would have copies of a weight. The optimizer's state and its update
// follow from the gradient's.
#include <algorithm>
#include <optional>
#include <ranges>

#include "core/ops/collectives.h"
#include "scheduler/rewrite/lineage.h"
#include "scheduler/rewrite/precision.h"
#include "scheduler/rewrite/rewriter.h"
#include "scheduler/sharding/axis_placer.h"
#include "scheduler/sharding/passes.h"
#include "scheduler/training/passes.h"

namespace sluice {
namespace {

// From the outermost. A sum over a split would differ from that over the whole, so fixed shares leave out the
// context.
std::vector<size_t> ShardedAxes(const Mesh& mesh) {
  std::vector<size_t> axes;
  for (const size_t axis : {kDataAxis, kExpertAxis, kContextAxis}) {
    if (mesh.size(axis) > 1 && (axis == kDataAxis || !mesh.fixed_shares())) axes.push_back(axis);
  }
  return axes;
}

// The split that leaves the first rank the smallest part, among the dimensions that `taken` has left.
Placement ShardOf(const Shape& shape, const Sharding& taken, int ranks) {
  Placement best;
  double least = 1;
  for (int64_t dim = 0; dim < std::ssize(shape); ++dim) {
    const int64_t size = shape[dim];
    const auto takes = [&](Placement other) { return SplitOneDimension(other, Placement::Split(dim)); };
    if (size == 0 || std::ranges::any_of(taken, takes)) continue;
    const double part = static_cast<double>(CeilDiv(size, ranks)) / static_cast<double>(size);
    // An outer axis travels without a copy, which is worth a little unevenness.
    if (part >= least * (best.split() ? 0.95 : 1)) continue;
    best = Placement::Split(dim);
    least = part;
  }
  return best;
}

// With a shard on each of those axes that is still whole. They all cut one dimension.
Sharding WithShards(const ValueInfo& weight, const Mesh& mesh, std::vector<size_t> axes) {
  Sharding sharding = weight.sharding;
  std::erase_if(axes, [&](size_t axis) { return sharding[axis].split(); });
  int ranks = 1;
  for (const size_t axis : axes) ranks *= mesh.size(axis);
  const Placement shard = ShardOf(weight.type.shape, sharding, ranks);
  for (const size_t axis : axes) sharding[axis] = shard;
  return sharding;
}

std::optional<Placement> PinOn(size_t axis, const Node& node) {
  const std::optional<ops::Pinning> pin = ops::PinningOf(node);
  return pin && pin->mesh_axis == axis ? std::optional(pin->value) : std::nullopt;
}

// For each value, what a reader pins it to on the axis, also from behind casts and pins on other axes.
std::vector<std::optional<Placement>> PinsOn(size_t axis, const Graph& graph) {
  std::vector<std::optional<Placement>> pinned(graph.value_count());
  for (const Node& node : std::views::reverse(graph.nodes)) {
    if (node.op != &ops::kPin && SourceOfCast(graph, node) == kNoValue) continue;
    if (const auto pin = PinOn(axis, node) ? PinOn(axis, node) : pinned[node.outputs[0]])
      pinned[node.inputs[0]] = pin;
  }
  return pinned;
}

// A weight is gathered for each of its readers, and for each micro-batch, so that it is never whole for long.
// Nor is what follows from it alone.
void GatherBeforeUse(Graph& graph, std::vector<std::vector<size_t>> sharded_axes) {
  const auto sharded = [&](ValueId value) { return !sharded_axes[value].empty(); };
  const std::vector<Lineage> lineage = LineageOf(graph);
  std::vector<bool> gathered(graph.value_count());
  for (Node& node : std::exchange(graph.nodes, {})) {
    const bool unary = node.inputs.size() == 1 && node.outputs.size() == 1;
    // Casting first halves the traffic.
    if (unary && sharded(node.inputs[0]) && node.attrs.Has<Expr>() &&
        graph.shape(node.inputs[0]) == graph.shape(node.outputs[0]) &&
        graph.type(node.outputs[0]).bytes() <= graph.type(node.inputs[0]).bytes()) {
      sharded_axes[node.outputs[0]] = sharded_axes[node.inputs[0]];
    } else if (!PinOn(kDataAxis, node)) {
      node.origin.transient =
          lineage[node.outputs[0]].weights_alone() &&
          std::ranges::any_of(node.inputs, [&](ValueId input) { return sharded(input) || gathered[input]; });
      for (const ValueId output : node.outputs) gathered[output] = node.origin.transient;
      graph.origin = node.origin;
      graph.origin.transient = true;
      for (ValueId& input : node.inputs) {
        for (const size_t axis : std::views::reverse(sharded_axes[input]))
          input = ops::Pin(graph, input, {axis, Placement::Broadcast()});
      }
    }
    graph.nodes.push_back(std::move(node));
  }
}

}  // namespace

void ShardParameters(Graph& graph, const Strategy& strategy, const VariableHomes& homes) {
  const Mesh mesh = strategy.mesh();
  const std::vector<size_t> axes = ShardedAxes(mesh);
  if (axes.empty()) return;
  std::vector<std::vector<std::optional<Placement>>> pins(kMeshAxes);
  for (const size_t axis : axes) pins[axis] = PinsOn(axis, graph);
  std::vector<std::vector<size_t>> sharded_axes(graph.value_count());
  for (const Variable& variable : graph.variables) {
    if (variable.kind != Variable::Kind::kParameter) continue;
    ValueInfo& weight = graph.info(variable.value);
    const bool undecided = !homes.contains(variable.name);
    std::vector<size_t> unpinned;
    for (const size_t axis : axes) {
      const std::optional<Placement> pin = pins[axis][variable.value];
      const auto clashes = [&](Placement other) { return SplitOneDimension(other, *pin); };
      if (!pin) unpinned.push_back(axis);
      if (pin && undecided && std::ranges::none_of(weight.sharding, clashes)) weight.sharding[axis] = *pin;
    }
    if (undecided && strategy.shard == Shard::kParameters)
      weight.sharding = WithShards(weight, mesh, unpinned);
    std::ranges::copy_if(unpinned, std::back_inserter(sharded_axes[variable.value]),
                         [&](size_t axis) { return weight.sharding[axis].split(); });
  }
  GatherBeforeUse(graph, std::move(sharded_axes));
}

void ShardGradients(Graph& graph, const Strategy& strategy, std::vector<ParameterGradient>& gradients) {
  const Mesh mesh = strategy.mesh();
  const std::vector<size_t> axes = strategy.shard == Shard::kNone ? std::vector<size_t>() : ShardedAxes(mesh);
  if (axes.empty() && !strategy.fixed_shares) return;
  // Right after each gradient, so that it is sent while the backward pass goes on.
  Followers pins(graph);
  for (auto& [index, gradient] : gradients) {
    const Variable& variable = graph.variables[index];
    const ValueInfo weight = graph.info(variable.value);
    const Sharding shards = WithShards(weight, mesh, axes);
    const bool sharded = std::ranges::any_of(axes, [&](size_t axis) { return shards[axis].split(); });
    if (!sharded && !strategy.fixed_shares) continue;
    graph.origin = {.scope = variable.name, .role = Role::kUpdate, .stage = variable.stage};
    std::vector<Node>& chain = pins.After(gradient);
    const auto pin = [&, &value = gradient](size_t axis, Placement placement) {
      value = ops::Pin(graph, value, {axis, placement});
      chain.push_back(std::move(graph.nodes.back()));
      graph.nodes.pop_back();
    };
    // At the first level the micro-batches are added up whole, and sent once. Fixed shares are always summed
    // here, by one pin or the other.
    if (!strategy.fixed_shares && strategy.shard == Shard::kOptimizer)
      pin(kMicroAxis, Placement::Broadcast());
    pin(kTensorAxis, weight.sharding[kTensorAxis]);
    if (!sharded) pin(kMicroAxis, Placement::Broadcast());
    for (const size_t axis : axes) pin(axis, shards[axis]);
  }
  pins.Insert();
}

}  // namespace sluice

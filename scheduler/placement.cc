// Placement spreads the batch's split forward through the graph, at each node taking the signature that
// moves the least data. Data parallelism is all a consequence of that.
#include <algorithm>
#include <limits>
#include <optional>
#include <ranges>

#include "core/ops/collectives.h"
#include "scheduler/passes.h"

namespace sluice {
namespace {

// The bytes that a rank sends to change a tensor's placement.
double Traffic(Placement from, Placement to, int64_t bytes) {
  if (from == to || (from.broadcast() && to.split())) return 0;
  if (to.partial()) return std::numeric_limits<double>::infinity();
  return 2.0 * static_cast<double>(bytes);
}

// The choices for one mesh axis.
class AxisPlacer {
 public:
  AxisPlacer(const Graph& graph, const Mesh& mesh, size_t axis)
      : graph_(graph), axis_(axis), parts_(mesh.axes()[axis].size), placements_(graph.value_count()) {
    if (parts_ > 1 && axis == kDataAxis) {
      for (const GraphInput& input : graph.inputs) placements_[input.value] = Placement::Split(0);
    }
    for (const Node& node : graph.nodes) Record(node, chosen_.emplace_back(Cheapest(node)));
    if (parts_ > 1) SplitSources();
  }

  Placement placement(ValueId value) const { return placements_[value]; }
  Placement wanted(size_t node, size_t input) const { return chosen_[node].inputs[input]; }

 private:
  std::vector<Signature> SignaturesOf(const Node& node) const {
    if (parts_ == 1 || node.op->signatures == nullptr) return {};
    return node.op->signatures(graph_.SpecOf(node), {parts_});
  }

  void Record(const Node& node, const Signature& signature) {
    for (size_t i = 0; i < node.outputs.size(); ++i) placements_[node.outputs[i]] = signature.outputs[i];
  }

  double TrafficOf(const Node& node, const Signature& signature) const {
    double traffic = 0;
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      traffic +=
          Traffic(placements_[node.inputs[i]], signature.inputs[i], graph_.info(node.inputs[i]).type.bytes());
    }
    return traffic;
  }

  // Whether the signature carries on a split or a partial sum, rather than start one.
  bool Continues(const Node& node, const Signature& signature) const {
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      if (!signature.inputs[i].broadcast() && signature.inputs[i] == placements_[node.inputs[i]]) return true;
    }
    return false;
  }

  Signature Cheapest(const Node& node) const {
    if (node.op->kind == OpKind::kReshard && parts_ > 1) {
      const Placement pinned = ops::PinningOf(node)->value;
      return {{pinned}, {pinned}};
    }
    Signature best{std::vector<Placement>(node.inputs.size()), std::vector<Placement>(node.outputs.size())};
    for (Signature& signature : SignaturesOf(node)) {
      if (Continues(node, signature) && TrafficOf(node, signature) < TrafficOf(node, best))
        best = std::move(signature);
    }
    return best;
  }

  // Where all readers want the same split of a value that every rank would compute whole, computes just
  // the share. This is how constants and random numbers come to be made in shards.
  void SplitSources() {
    std::vector<std::optional<Placement>> demand(graph_.value_count());
    const auto ask = [&](ValueId value, Placement placement) {
      demand[value] = demand[value].value_or(placement) == placement ? placement : Placement::Broadcast();
    };
    for (const ValueId result : graph_.ResultValues()) ask(result, Placement::Broadcast());
    const auto whole = [&](ValueId value) { return placements_[value].broadcast(); };
    for (size_t index = graph_.nodes.size(); index-- > 0;) {
      const Node& node = graph_.nodes[index];
      const Placement asked = demand[node.outputs[0]].value_or(Placement::Broadcast());
      if (asked.split() && node.outputs.size() == 1 && whole(node.outputs[0]) &&
          std::ranges::all_of(node.inputs, whole)) {
        for (Signature& signature : SignaturesOf(node)) {
          if (signature.outputs[0] != asked) continue;
          Record(node, chosen_[index] = std::move(signature));
          break;
        }
      }
      for (size_t i = 0; i < node.inputs.size(); ++i) ask(node.inputs[i], chosen_[index].inputs[i]);
    }
  }

  const Graph& graph_;
  size_t axis_;
  int parts_;
  std::vector<Placement> placements_;
  std::vector<Signature> chosen_;
};

// The reshard nodes, one for each value and sharding that some reader wants.
class Reshards {
 public:
  explicit Reshards(Graph& graph) : graph_(graph), of_value_(graph.value_count()) {}

  ValueId Get(ValueId value, const Sharding& sharding, const Origin& reader) {
    if (graph_.info(value).sharding == sharding) return value;
    std::vector<Node>& nodes = of_value_[value];
    auto node = std::ranges::find_if(
        nodes, [&](const Node& each) { return graph_.info(each.outputs[0]).sharding == sharding; });
    if (node == nodes.end()) {
      node = nodes.insert(
          node, {&ops::kReshard, {value}, {graph_.NewValue(graph_.type(value), sharding)}, {}, reader});
    }
    // It must be in time for its most urgent reader.
    node->origin.role = std::min(node->origin.role, reader.role);
    if (reader.rate == Rate::kOnce) node->origin.rate = Rate::kOnce;
    return node->outputs[0];
  }

  // Each goes right after its value's producer, so that collectives start as early as they can.
  void Insert() {
    const auto append = [&](const ValueIds& values) {
      for (const ValueId value : values)
        std::ranges::move(of_value_[value], std::back_inserter(graph_.nodes));
    };
    std::vector<Node> nodes = std::exchange(graph_.nodes, {});
    append(graph_.Sources());
    for (const Node& node : nodes) {
      graph_.nodes.push_back(node);
      append(node.outputs);
    }
  }

 private:
  Graph& graph_;
  std::vector<std::vector<Node>> of_value_;
};

// A reshard of what the batch alone decides, such as the count of its targets, goes first in the step, and is
// long over when it is needed.
void HoistBatchReshards(Graph& graph) {
  std::vector<bool> from_variables(graph.value_count());
  for (const Variable& variable : graph.variables) from_variables[variable.value] = true;
  for (const Node& node : graph.nodes) {
    const bool tainted =
        std::ranges::any_of(node.inputs, [&](ValueId input) { return from_variables[input]; });
    for (const ValueId output : node.outputs) from_variables[output] = tainted;
  }
  std::vector<bool> early(graph.value_count());
  const auto is_early = [&](const Node& node) {
    return std::ranges::any_of(node.outputs, [&](ValueId output) { return early[output]; });
  };
  for (const Node& node : std::views::reverse(graph.nodes)) {
    const ValueId output = node.outputs[0];
    if (node.op->kind == OpKind::kReshard && !from_variables[output]) early[output] = true;
    if (!is_early(node)) continue;
    for (const ValueId input : node.inputs) early[input] = true;
  }
  std::ranges::stable_partition(graph.nodes, is_early);
}

}  // namespace

void Place(Graph& graph, const Mesh& mesh) {
  std::vector<AxisPlacer> axes;
  axes.reserve(mesh.axes().size());
  for (size_t axis = 0; axis < mesh.axes().size(); ++axis) axes.emplace_back(graph, mesh, axis);
  for (ValueId value = 0; value < static_cast<ValueId>(graph.value_count()); ++value) {
    Sharding& sharding = graph.info(value).sharding;
    sharding.clear();
    for (const AxisPlacer& axis : axes) sharding.push_back(axis.placement(value));
  }

  Reshards reshards(graph);
  for (size_t index = 0; index < graph.nodes.size(); ++index) {
    Node& node = graph.nodes[index];
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      Sharding wanted;
      for (const AxisPlacer& axis : axes) wanted.push_back(axis.wanted(index, i));
      node.inputs[i] = reshards.Get(node.inputs[i], wanted, node.origin);
    }
  }
  for (GraphOutput& output : graph.outputs) {
    output.value =
        reshards.Get(output.value, Sharding(axes.size()), {.scope = output.name, .role = Role::kUpdate});
  }
  for (Variable& variable : graph.variables) {
    if (variable.updated == kNoValue) continue;
    const Sharding stored = graph.info(variable.value).sharding;
    variable.updated =
        reshards.Get(variable.updated, stored, {.scope = variable.name, .role = Role::kUpdate});
  }
  reshards.Insert();
  HoistBatchReshards(graph);
}

}  // namespace sluice

#include <algorithm>
#include <optional>

#include "core/ops/collectives.h"
#include "scheduler/rewrite/rewriter.h"
#include "scheduler/sharding/axis_placer.h"
#include "scheduler/sharding/passes.h"

namespace sluice {
namespace {

constexpr size_t kInnermostFirst[] = {kTensorAxis, kContextAxis, kExpertAxis, kDataAxis, kMicroAxis};

// A change of sharding, as changes on one axis each.
class Route {
 public:
  struct Step {
    size_t axis = 0;
    Placement placement;
  };

  Route(const Sharding& from, const Sharding& to) : from_(from), to_(to) {}

  Step First() const {
    std::optional<Step> best;
    for (const size_t axis : kInnermostFirst) {
      if (from_[axis] == to_[axis]) continue;
      // Micro-batches never run at once, and an all-to-all exchanges two dimensions.
      const bool direct =
          from_[axis].broadcast() || (axis != kMicroAxis && !SplitOneDimension(from_[axis], to_[axis]));
      const Step step{axis, direct ? to_[axis] : Placement::Broadcast()};
      if (IsFree(step) && (!best || Urgency(step) < Urgency(*best))) best = step;
    }
    if (best) return *best;
    const size_t* in_the_way = std::ranges::find_if(kInnermostFirst, [&](size_t axis) {
      return from_[axis].split() && IsInnermost(axis, from_[axis]) &&
             (from_[axis] != to_[axis] || ChangesAround(axis, from_[axis]));
    });
    return {*in_the_way, Placement::Broadcast()};
  }

 private:
  // Whether another axis has yet to start or stop a split that this one lies within.
  bool ChangesAround(size_t axis, Placement inner) const {
    return std::ranges::any_of(kInnermostFirst, [&](size_t other) {
      return from_[other] != to_[other] &&
             (LiesWithin(axis, inner, other, from_[other]) || LiesWithin(axis, inner, other, to_[other]));
    });
  }

  bool IsInnermost(size_t axis, Placement cut) const {
    return std::ranges::none_of(kInnermostFirst,
                                [&](size_t other) { return LiesWithin(other, from_[other], axis, cut); });
  }

  // A dimension is cut from the outermost split on, and is joined in the reverse order.
  bool IsFree(const Step& step) const {
    return IsInnermost(step.axis, from_[step.axis]) && IsInnermost(step.axis, step.placement) &&
           !ChangesAround(step.axis, step.placement);
  }

  // What makes the tensor smaller, or is needed less often after it, goes first.
  int Urgency(const Step& step) const {
    if (from_[step.axis].broadcast()) return 0;
    if (from_[step.axis].partial()) return step.axis == kMicroAxis ? 1 : step.placement.split() ? 2 : 3;
    return step.placement.split() ? 4 : 5;
  }

  const Sharding& from_;
  const Sharding& to_;
};

// Fixed shares are summed before all else, and over micro-batches and data ranks in one step.
std::optional<Route::Step> SumShares(Sharding& from, const Sharding& to) {
  const auto is_summed = [&](size_t axis) { return from[axis].partial() && !to[axis].partial(); };
  if (!is_summed(kMicroAxis) && !is_summed(kDataAxis)) return std::nullopt;
  if (!is_summed(kDataAxis)) return Route::Step{kMicroAxis, Placement::Broadcast()};
  from[kMicroAxis] = Placement::Broadcast();
  const bool scatters = std::ranges::none_of(kInnermostFirst, [&](size_t other) {
    return other != kDataAxis &&
           (SplitOneDimension(from[other], to[kDataAxis]) || SplitOneDimension(to[other], to[kDataAxis]));
  });
  return Route::Step{kDataAxis, scatters ? to[kDataAxis] : Placement::Broadcast()};
}

// The reshard nodes. Each goes right after its value's producer, so that collectives start as early as they
// can, and serves all readers; but a transient one is its reader's own, and goes right before it.
class Reshards {
 public:
  Reshards(Graph& graph, bool fixed_shares)
      : graph_(graph), fixed_shares_(fixed_shares), shared_(graph), stage_of_(graph.Stages()) {}

  ValueId Get(ValueId source, const Sharding& sharding, const Origin& reader) {
    std::vector<Node>& nodes = reader.transient ? graph_.nodes : shared_.After(source);
    ValueId value = source;
    while (graph_.info(value).sharding != sharding) {
      Sharding next = graph_.info(value).sharding;
      const std::optional<Route::Step> sum = fixed_shares_ ? SumShares(next, sharding) : std::nullopt;
      const Route::Step step = sum ? *sum : Route(next, sharding).First();
      next[step.axis] = step.placement;
      auto node = reader.transient ? nodes.end() : std::ranges::find_if(nodes, [&](const Node& each) {
        return each.inputs[0] == value && graph_.info(each.outputs[0]).sharding == next;
      });
      if (node == nodes.end()) {
        const ops::ReshardAttrs attrs{step.axis};
        node = nodes.insert(
            node, {&ops::kReshard, {value}, {graph_.NewValue(graph_.type(value), next)}, attrs, reader});
        node->origin.stage = stage_of_[source];
      }
      // It must be in time for its most urgent reader.
      node->origin.role = std::min(node->origin.role, reader.role);
      if (reader.rate == Rate::kOnce) node->origin.rate = Rate::kOnce;
      value = node->outputs[0];
    }
    return value;
  }

  void Insert() { shared_.Insert(); }

 private:
  Graph& graph_;
  bool fixed_shares_;
  Followers shared_;
  std::vector<int> stage_of_;
};

}  // namespace

void Place(Graph& graph, const Mesh& mesh) {
  const AxisPlacer tensor(graph, mesh, kTensorAxis);
  std::optional<AxisPlacer> fixed;
  if (mesh.fixed_shares()) {
    const Mesh as_one = Mesh::Of({.micro_batches = mesh.size(kMicroAxis) * mesh.size(kDataAxis),
                                  .tensor = mesh.size(kTensorAxis),
                                  .fixed_shares = true});
    fixed.emplace(graph, as_one, kMicroAxis, std::vector{&tensor});
  }
  const AxisPlacer* shares = fixed ? &*fixed : nullptr;
  const AxisPlacer micro(graph, mesh, kMicroAxis, {&tensor}, shares);
  const AxisPlacer data(graph, mesh, kDataAxis, {&tensor, &micro}, shares);
  const AxisPlacer expert(graph, mesh, kExpertAxis, {&tensor, &micro, &data});
  const AxisPlacer context(graph, mesh, kContextAxis, {&tensor, &micro, &data, &expert});
  const auto sharding_by = [&](const auto& pick) {
    return Sharding{pick(micro), {}, pick(data), pick(expert), pick(context), pick(tensor)};
  };
  for (ValueId value = 0; value < static_cast<ValueId>(graph.value_count()); ++value)
    graph.info(value).sharding = sharding_by([&](const AxisPlacer& axis) { return axis.placement(value); });

  Reshards reshards(graph, mesh.fixed_shares());
  std::vector<Node> nodes = std::exchange(graph.nodes, {});
  for (size_t index = 0; index < nodes.size(); ++index) {
    Node& node = nodes[index];
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      const Sharding wanted =
          sharding_by([&](const AxisPlacer& axis) { return axis.chosen(index).inputs[i]; });
      node.inputs[i] = reshards.Get(node.inputs[i], wanted, node.origin);
    }
    graph.nodes.push_back(std::move(node));
  }
  for (GraphOutput& output : graph.outputs)
    output.value =
        reshards.Get(output.value, Sharding(kMeshAxes), {.scope = output.name, .role = Role::kUpdate});
  for (Variable& variable : graph.variables) {
    if (variable.updated == kNoValue) continue;
    const Sharding stored = graph.info(variable.value).sharding;
    variable.updated =
        reshards.Get(variable.updated, stored, {.scope = variable.name, .role = Role::kUpdate});
  }
  reshards.Insert();
}

}  // namespace sluice

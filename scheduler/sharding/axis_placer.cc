#include "scheduler/sharding/axis_placer.h"

#include <algorithm>
#include <limits>

#include "core/ops/collectives.h"
#include "scheduler/sharding/refiner.h"

namespace sluice {
namespace {

// In proportion to the bytes that a rank sends to change a tensor's placement.
double BytesMoved(Placement from, Placement to, int64_t bytes) {
  if (from == to) return 0;
  if (to.partial()) return std::numeric_limits<double>::infinity();
  // A slice sends nothing, but is a copy.
  if (from.broadcast()) return 1e-3;
  return 1 + static_cast<double>(bytes) * (from.partial() && to.broadcast() ? 2 : 1);
}

// Two mesh axes can split one dimension only if they are the batch's, and cut it alike.
bool MayCombine(Placement a, Placement b, bool of_batch) {
  return !SplitOneDimension(a, b) || (of_batch && a == b);
}

}  // namespace

Signature AllBroadcast(const Node& node) {
  return {std::vector<Placement>(node.inputs.size()), std::vector<Placement>(node.outputs.size())};
}

bool IsAllBroadcast(const std::vector<Placement>& placements) {
  return std::ranges::all_of(placements, &Placement::broadcast);
}

AxisPlacer::AxisPlacer(const Graph& graph, const Mesh& mesh, size_t axis,
                       std::vector<const AxisPlacer*> earlier)
    : graph_(graph),
      axis_(axis),
      parts_(mesh.size(axis)),
      micro_batches_(mesh.size(kMicroAxis)),
      ranks_(axis == kTensorAxis ? parts_ : int64_t{micro_batches_} * mesh.size(kDataAxis)),
      earlier_(std::move(earlier)),
      placements_(graph.value_count(), Placement()),
      chosen_(graph.nodes.size()) {
  if (parts_ > 1 && axis != kTensorAxis) {
    for (const GraphInput& input : graph.inputs) {
      if (input.batched) placements_[input.value] = Placement::Split(0);
    }
  }
  for (const Variable& variable : graph.variables) {
    const Sharding& stored = graph.info(variable.value).sharding;
    if (!stored.empty())
      placements_[variable.value] = stored[axis];
    else if (variable.kind == Variable::Kind::kOptimizer && axis != kMicroAxis)
      placements_[variable.value].reset();
  }
  for (size_t index = 0; index < graph.nodes.size(); ++index) Record(index, Cheapest(index));
  if (parts_ > 1) SplitSources();
}

bool AxisPlacer::Agrees(size_t node, const Signature& signature) const {
  return std::ranges::all_of(earlier_, [&](const AxisPlacer* other) {
    const auto agree = [&](Placement own, Placement theirs) {
      return MayCombine(own, theirs, other->axis_ == kMicroAxis);
    };
    return std::ranges::equal(signature.inputs, other->chosen(node).inputs, agree) &&
           std::ranges::equal(signature.outputs, other->chosen(node).outputs, agree);
  });
}

std::vector<Signature> AxisPlacer::SignaturesOf(size_t index, const KernelSpec& spec) const {
  const Node& node = graph_.nodes[index];
  if (node.op->signatures == nullptr) return {};
  Parts parts{parts_};
  for (const AxisPlacer* other : earlier_) {
    if (other->axis_ == kMicroAxis && !IsAllBroadcast(other->chosen(index).inputs))
      parts.insert(parts.begin(), micro_batches_);
  }
  std::vector<Signature> signatures = node.op->signatures(spec, parts);
  if (const auto pin = ops::PinningOf(node)) {
    std::erase_if(signatures, [&](const Signature& signature) {
      return !MayCombine(signature.inputs[0], pin->value,
                         axis_ != kTensorAxis && pin->mesh_axis != kTensorAxis);
    });
  }
  if (node.op != &ops::kTransfer) return signatures;
  // All stages get a result in the same bits; and a sum over micro-batches is sent once, when it is complete.
  std::erase_if(signatures, [&](const Signature& signature) {
    return node.origin.stage == kEveryStage || (axis_ == kMicroAxis && signature.inputs[0].partial());
  });
  return signatures;
}

double AxisPlacer::TrafficOf(const Node& node, const Signature& signature) const {
  double traffic = 0;
  for (size_t i = 0; i < node.inputs.size(); ++i) {
    const Placement wanted = signature.inputs[i];
    const Placement given = placements_[node.inputs[i]].value_or(wanted.partial() ? Placement() : wanted);
    traffic += BytesMoved(given, wanted, graph_.info(node.inputs[i]).type.bytes());
  }
  return traffic;
}

Signature AxisPlacer::Cheapest(size_t index) const {
  const Node& node = graph_.nodes[index];
  Signature best = AllBroadcast(node);
  if (parts_ == 1) return best;
  if (const auto pin = ops::PinningOf(node); pin && pin->mesh_axis == axis_)
    return {{pin->value}, {pin->value}};
  double least = TrafficOf(node, best);
  if (least == 0) return best;
  const KernelSpec spec = graph_.SpecOf(node);
  for (const Signature& signature : SignaturesOf(index, spec)) {
    Refiner refiner(*node.op, spec, signature, ranks_);
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      if (placement(node.inputs[i]).broadcast()) continue;
      std::optional<Signature> refined = refiner.New(i, placement(node.inputs[i]));
      if (!refined || TrafficOf(node, *refined) >= least || !Agrees(index, *refined)) continue;
      best = *std::move(refined);
      least = TrafficOf(node, best);
    }
  }
  return best;
}

void AxisPlacer::Record(size_t index, Signature signature) {
  const Node& node = graph_.nodes[index];
  for (size_t i = 0; i < node.inputs.size(); ++i) {
    if (!placements_[node.inputs[i]]) placements_[node.inputs[i]] = signature.inputs[i];
  }
  for (size_t i = 0; i < node.outputs.size(); ++i) placements_[node.outputs[i]] = signature.outputs[i];
  chosen_[index] = std::move(signature);
}

// Where all readers want the same split of a value that every rank would compute whole, computes just the
// share. This is how constants, random numbers and first weights come to be made in shards.
void AxisPlacer::SplitSources() {
  std::vector<std::optional<Placement>> demand(graph_.value_count());
  const auto ask = [&](ValueId value, Placement wanted) {
    demand[value] = demand[value].value_or(wanted) == wanted ? wanted : Placement::Broadcast();
  };
  for (const GraphOutput& output : graph_.outputs) ask(output.value, Placement::Broadcast());
  for (const Variable& variable : graph_.variables) {
    if (variable.updated != kNoValue) ask(variable.updated, placement(variable.value));
  }
  for (size_t index = graph_.nodes.size(); index-- > 0;) {
    const Node& node = graph_.nodes[index];
    const Placement asked = demand[node.outputs[0]].value_or(Placement::Broadcast());
    if (asked.split() && node.outputs.size() == 1) MakeInShares(index, asked);
    for (size_t i = 0; i < node.inputs.size(); ++i) ask(node.inputs[i], chosen_[index].inputs[i]);
  }
}

void AxisPlacer::MakeInShares(size_t index, Placement wanted) {
  const Node& node = graph_.nodes[index];
  const auto whole = [&](ValueId value) { return placement(value).broadcast(); };
  if (const auto pin = ops::PinningOf(node); pin && pin->mesh_axis == axis_) return;
  if (!whole(node.outputs[0]) || !std::ranges::all_of(node.inputs, whole)) return;
  const KernelSpec spec = graph_.SpecOf(node);
  for (const Signature& signature : SignaturesOf(index, spec)) {
    std::optional<Signature> refined = Refined(*node.op, spec, signature, node.inputs.size(), wanted, ranks_);
    if (refined && Agrees(index, *refined)) return Record(index, *std::move(refined));
  }
}

}  // namespace sluice

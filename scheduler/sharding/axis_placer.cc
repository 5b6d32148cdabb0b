#include "scheduler/sharding/axis_placer.h"

#include <algorithm>
#include <limits>

#include "core/ops/collectives.h"
#include "core/ops/ops.h"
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

// That may come to share a dimension which the axis splits.
int64_t SharersOn(const Mesh& mesh, size_t axis) {
  return CutsBatch(axis) ? int64_t{mesh.size(kMicroAxis)} * mesh.size(kDataAxis) * mesh.size(kExpertAxis)
                         : mesh.size(axis);
}

// The context's splits lie within others, so no count of ranks makes two of them alike.
constexpr int64_t kNeverNormalized = std::numeric_limits<int64_t>::max();

// Each element of its result has the same bits wherever the cuts are.
bool IsExactWhenSplit(const Node& node) {
  return node.op == &ops::kElementwise || node.op->kind != OpKind::kKernel || node.inputs.empty();
}

}  // namespace

// The batch's axes must cut a dimension alike. Otherwise the outer split must leave whole the pieces that the
// inner one cuts.
bool MayCombine(const Mesh& mesh, const Shape& shape, size_t axis, Placement placement, size_t other_axis,
                Placement other) {
  if (!SplitOneDimension(placement, other) || axis == other_axis) return true;
  if (LiesWithin(other_axis, other, axis, placement))
    return MayCombine(mesh, shape, other_axis, other, axis, placement);
  if (CutsBatch(axis)) return CutsBatch(other_axis) && placement == other;
  const bool finer = placement.groups > other.groups;
  if (placement.groups % other.groups != 0 || (axis == kTensorAxis && !finer)) return false;
  const int64_t size = shape[other.dim];
  const int64_t piece = finer ? size / placement.groups : placement.unit;
  return size == 0 || other.unit % piece == 0 ||
         (other.unit == 1 && size / other.groups % (piece * SharersOn(mesh, other_axis)) == 0);
}

Signature AllBroadcast(const Node& node) {
  return {std::vector<Placement>(node.inputs.size()), std::vector<Placement>(node.outputs.size())};
}

bool IsAllBroadcast(const std::vector<Placement>& placements) {
  return std::ranges::all_of(placements, &Placement::broadcast);
}

AxisPlacer::AxisPlacer(const Graph& graph, const Mesh& mesh, size_t axis,
                       std::vector<const AxisPlacer*> earlier, const AxisPlacer* shares)
    : graph_(graph),
      mesh_(mesh),
      axis_(axis),
      parts_(mesh.size(axis)),
      ranks_(axis == kContextAxis ? kNeverNormalized : SharersOn(mesh, axis)),
      earlier_(std::move(earlier)),
      shares_(shares),
      placements_(graph.value_count(), Placement()),
      chosen_(graph.nodes.size()) {
  if (parts_ > 1 && CutsBatch(axis)) {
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
    const auto agree = [&](const ValueIds& values, const std::vector<Placement>& own,
                           const std::vector<Placement>& theirs) {
      for (size_t i = 0; i < values.size(); ++i) {
        if (!MayCombine(mesh_, graph_.info(values[i]).type.shape, axis_, own[i], other->axis_, theirs[i]))
          return false;
      }
      return true;
    };
    return agree(graph_.nodes[node].inputs, signature.inputs, other->chosen(node).inputs) &&
           agree(graph_.nodes[node].outputs, signature.outputs, other->chosen(node).outputs);
  });
}

// What the shares each compute whole, data ranks may still divide.
bool AxisPlacer::FollowsShares(size_t index) const {
  return shares_ != nullptr && (axis_ == kMicroAxis || !IsExactWhenSplit(graph_.nodes[index]) ||
                                !IsAllBroadcast(shares_->chosen(index).outputs));
}

std::vector<Signature> AxisPlacer::SignaturesOf(size_t index, const KernelSpec& spec) const {
  const Node& node = graph_.nodes[index];
  if (node.op->signatures == nullptr || FollowsShares(index)) return {};
  Parts parts;
  for (const AxisPlacer* other : earlier_) {
    if (CutsBatch(axis_) && CutsBatch(other->axis_) && !IsAllBroadcast(other->chosen(index).inputs))
      parts.push_back(other->parts_);
  }
  parts.push_back(parts_);
  std::vector<Signature> signatures = node.op->signatures(spec, parts);
  const std::optional<ops::Pinning> pin = ops::PinningOf(node);
  if (pin) {
    std::erase_if(signatures, [&](const Signature& signature) {
      return !MayCombine(mesh_, spec.inputs[0].shape, axis_, signature.inputs[0], pin->mesh_axis, pin->value);
    });
  }
  // A sum over micro-batches is sent once, when it is complete; but one over fixed shares must be taken at
  // the same node whatever the layout.
  const bool transfer = node.op == &ops::kTransfer;
  const bool sums = mesh_.fixed_shares()
                        ? shares_ != nullptr || (axis_ == kMicroAxis && pin && pin->mesh_axis == kDataAxis)
                        : transfer && axis_ == kMicroAxis;
  if (sums)
    std::erase_if(signatures, [](const Signature& signature) { return signature.outputs[0].partial(); });
  // All stages get a result in the same bits.
  if (transfer && node.origin.stage == kEveryStage) signatures.clear();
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
  if (FollowsShares(index)) return shares_->chosen(index);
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

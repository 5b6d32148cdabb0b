// A split by heads is first seen where a tensor is reshaped into heads, but must be made where its weight is
// stored. So the groups and units that any op names are first spread, both ways, to all values that share the
// index.
#include <algorithm>

#include "core/graph/signatures.h"
#include "core/ops/collectives.h"
#include "core/ops/norm.h"
#include "scheduler/rewrite/lineage.h"
#include "scheduler/sharding/axis_placer.h"
#include "scheduler/sharding/refiner.h"

namespace sluice {
namespace {

// Reshapes can name many ways to factor an axis, and the first few are those that matter.
constexpr size_t kMaxCutsOfValue = 12;

template <typename Item>
std::vector<Item> Joined(std::vector<Item> inputs, const std::vector<Item>& outputs) {
  inputs.insert(inputs.end(), outputs.begin(), outputs.end());
  return inputs;
}

class OptionFinder {
 public:
  OptionFinder(const Graph& graph, const Mesh& mesh, bool training)
      : graph_(graph),
        mesh_(mesh),
        parts_(mesh.size(kTensorAxis)),
        training_(training),
        lineage_(LineageOf(graph)),
        samples_(graph, Mesh::Of(2, 1, 1, 1), kMicroAxis),
        cuts_(graph.value_count()),
        options_(graph.nodes.size()) {
    for (const Variable& variable : graph.variables) {
      const Sharding& stored = graph.info(variable.value).sharding;
      if (!stored.empty()) Note(variable.value, stored[kTensorAxis]);
    }
    for (const Node& node : graph.nodes) {
      if (const std::optional<Placement> tokens = SplitOfNorm(node)) Note(node.inputs[0], *tokens);
    }
  }

  std::vector<std::vector<Signature>> Run() && {
    const size_t count = graph_.nodes.size();
    for (bool backward = true; std::exchange(grew_, false); backward = !backward) {
      for (size_t step = 0; step < count; ++step) Visit(backward ? count - 1 - step : step);
    }
    for (size_t index = 0; index < count; ++index) Restrict(index);
    return std::move(options_);
  }

 private:
  // In training, a norm of [samples,tokens,width] divides the tokens, of which the context has left it a
  // share. So do the residuals then, and no rank keeps either whole for the backward pass.
  std::optional<Placement> SplitOfNorm(const Node& node) const {
    if (!training_ || node.op != &ops::kRowNorm || !lineage_[node.inputs[0]].trunk()) return std::nullopt;
    const Shape& shape = graph_.info(node.inputs[0]).type.shape;
    const int context = mesh_.size(kContextAxis);
    if (shape.size() != 3 || shape[1] % context != 0) return std::nullopt;
    return Placement{.kind = Placement::Kind::kSplit, .dim = 1, .groups = context};
  }

  void Note(ValueId value, Placement placement) {
    std::vector<Placement>& cuts = cuts_[value];
    if (!placement.split() || placement == Placement::Split(placement.dim) ||
        cuts.size() == kMaxCutsOfValue || std::ranges::count(cuts, placement) > 0) {
      return;
    }
    cuts.push_back(placement);
    grew_ = true;
  }

  // A split must leave the samples alone, and give at least two ranks something.
  bool Allows(ValueId value, Placement placement) const {
    if (!placement.split()) return true;
    return !SplitOneDimension(samples_.placement(value), placement) &&
           graph_.info(value).type.shape[placement.dim] > placement.groups * placement.unit;
  }

  void Offer(size_t index, const ValueIds& operands, const std::optional<Signature>& signature) {
    if (!signature) return;
    const std::vector<Placement> placements = Joined(signature->inputs, signature->outputs);
    for (size_t i = 0; i < operands.size(); ++i) {
      if (!Allows(operands[i], placements[i])) return;
    }
    const auto same = [&](const Signature& other) {
      return Joined(other.inputs, other.outputs) == placements;
    };
    if (std::ranges::any_of(options_[index], same)) return;
    options_[index].push_back(*signature);
    for (size_t i = 0; i < operands.size(); ++i) Note(operands[i], placements[i]);
  }

  void Visit(size_t index) {
    const Node& node = graph_.nodes[index];
    if (node.op->signatures == nullptr) return;
    const ValueIds operands = Joined(node.inputs, node.outputs);
    const KernelSpec spec = graph_.SpecOf(node);
    for (const Signature& signature : node.op->signatures(spec, {parts_})) {
      const std::vector<Placement> placements = Joined(signature.inputs, signature.outputs);
      Refiner refiner(*node.op, spec, signature, parts_);
      for (size_t i = 0; i < operands.size(); ++i) {
        if (placements[i].broadcast()) continue;
        std::vector<Placement> wanted = cuts_[operands[i]];
        const Shape& shape = graph_.info(operands[i]).type.shape;
        wanted.insert(wanted.begin(), placements[i].split()
                                          ? Normalized(placements[i], shape[placements[i].dim], parts_)
                                          : placements[i]);
        for (const Placement cut : wanted) Offer(index, operands, refiner.New(i, cut));
      }
    }
  }

  // A matrix that a layer applies to its samples, rather than add to each.
  bool IsLayerWeight(const Node& node, size_t input) const {
    const Shape& shape = graph_.info(node.inputs[input]).type.shape;
    return lineage_[node.inputs[input]].weights_alone() && lineage_[node.outputs[0]].trunk() &&
           std::ranges::count_if(shape, [](int64_t size) { return size > 1; }) > 1 &&
           (node.op->flops != nullptr || !IsFloat(graph_.info(node.inputs.back()).type.dtype));
  }

  void Restrict(size_t index) {
    const Node& node = graph_.nodes[index];
    std::vector<Signature>& options = options_[index];
    options.insert(options.begin(), AllBroadcast(node));
    if (const auto pin = ops::PinningOf(node)) {
      std::erase_if(options, [&](const Signature& option) {
        return !MayCombine(mesh_, graph_.info(node.inputs[0]).type.shape, kTensorAxis, option.inputs[0],
                           pin->mesh_axis, pin->value);
      });
      if (pin->mesh_axis == kTensorAxis) options = {{{pin->value}, {pin->value}}};
    }
    if (const std::optional<Placement> tokens = SplitOfNorm(node)) {
      const auto other = [&](const Signature& option) { return option.inputs[0] != *tokens; };
      if (!std::ranges::all_of(options, other)) std::erase_if(options, other);
    }
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      const auto keeps_whole = [&](const Signature& option) { return !option.inputs[i].split(); };
      if (IsLayerWeight(node, i) && !std::ranges::all_of(options, keeps_whole))
        std::erase_if(options, keeps_whole);
    }
  }

  const Graph& graph_;
  Mesh mesh_;
  int parts_;
  bool training_;
  std::vector<Lineage> lineage_;
  AxisPlacer samples_;
  std::vector<std::vector<Placement>> cuts_;  // For each value, its splits with groups or a unit.
  bool grew_ = true;
  std::vector<std::vector<Signature>> options_;
};

}  // namespace

std::vector<std::vector<Signature>> TensorOptions(const Graph& graph, const Mesh& mesh, bool training) {
  return OptionFinder(graph, mesh, training).Run();
}

}  // namespace sluice

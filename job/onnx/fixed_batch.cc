#include "job/onnx/fixed_batch.h"

#include <algorithm>
#include <utility>

#include "core/graph/signatures.h"

namespace sluice::onnx {
namespace {

absl::Status Mixes() { return Invalid("this node may mix samples"); }

}  // namespace

absl::Status FixedBatch::AddInput(ValueId value, int64_t exported) {
  if (exported != exported_ || graph_.shape(value)[0] != given_) {
    return Invalid("its axis 0 is ", graph_.shape(value)[0], " in place of ", exported,
                   ", but another input's is ", given_, " in place of ", exported_);
  }
  axes_[value] = 0;
  return absl::OkStatus();
}

// Zeros of the shape that the value had at the export. Nothing that is computed from them is kept.
ValueId FixedBatch::StandIn(ValueId value) {
  if (!axes_.contains(value)) return value;
  TensorType type = graph_.type(value);
  int64_t& size = type.shape[axes_.at(value)];
  size = size / given_ * exported_;
  return ops::Fill(graph_, type.shape, type.dtype, 0);
}

absl::StatusOr<Shape> FixedBatch::Rescaled(Shape shape, int64_t axis) const {
  if (axis >= std::ssize(shape) || shape[axis] % exported_ != 0 ||
      __builtin_mul_overflow(shape[axis] / exported_, given_, &shape[axis])) {
    return Mixes();
  }
  return shape;
}

Lowered FixedBatch::LowerBatched(const FileNode& node, ValueIds inputs, ValueId expected,
                                 const Lowering& lowering) {
  const auto first = std::ranges::find_if(inputs, [&](ValueId input) { return axes_.contains(input); });
  const Shape from = graph_.shape(*first);
  const int64_t axis = axes_.at(*first);
  const Shape to = graph_.shape(expected);
  const std::string& type = node.type;

  if (type == "Reshape" || type == "Flatten" || type == "Unsqueeze") {
    // The samples must begin at the same places in both shapes.
    for (int64_t j = 0; j < std::ssize(to); ++j) {
      const absl::StatusOr<Shape> shape = Rescaled(to, j);
      if (shape.ok() && ElementCount(Sizes(to, 0, j)) == ElementCount(Sizes(from, 0, axis)))
        return ValueIds{ops::Reshape(graph_, inputs[0], *shape)};
    }
    return Mixes();
  }
  if (type == "Expand") {
    ASSIGN_OR_RETURN(const Shape shape, Rescaled(to, axis + std::ssize(to) - std::ssize(from)));
    return ValueIds{ops::BroadcastTo(graph_, inputs[0], shape)};
  }
  if (type == "Concat") {
    // What is the same for all samples, such as a class token, is repeated for each.
    for (ValueId& input : inputs) {
      if (axes_.contains(input)) continue;
      ASSIGN_OR_RETURN(const Shape shape, Rescaled(graph_.shape(input), axis));
      const ValueId source = expanded_.contains(input) ? expanded_.at(input) : input;
      const int64_t own = axis + graph_.type(source).rank() - std::ssize(shape);
      if (own >= 0 && graph_.shape(source)[own] != 1) return Mixes();
      input = ops::BroadcastTo(graph_, source, shape);
    }
    RETURN_IF_ERROR(graph_.status());
  }
  // These two are told the size of the batch in a list.
  const size_t list = type == "Resize" && !node.attributes.contains("axes") ? 3
                      : type == "AffineGrid"                                ? 1
                                                                            : 0;
  if (list != 0 && axis == 0) {
    ASSIGN_OR_RETURN(Shape sizes, Call(state_, node, inputs, false).Integers(list, "the sizes"));
    if (!sizes.empty()) {
      ASSIGN_OR_RETURN(sizes, Rescaled(sizes, 0));
      inputs[list] = state_.Constant(Tensor::Of<int64_t>({std::ssize(sizes)}, sizes));
    }
  }
  return lowering(inputs, state_.recorder.training());
}

// Samples stay apart exactly if each could be computed on a rank of its own, which the sharding rules say.
absl::Status FixedBatch::CheckApart(size_t first_node) const {
  if (given_ == 1) return absl::OkStatus();
  std::map<ValueId, int64_t> inner;
  for (size_t index = first_node; index < graph_.nodes.size(); ++index) {
    const Node& node = graph_.nodes[index];
    std::map<size_t, Placement> required;
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      for (const auto* axes : {&axes_, &std::as_const(inner)}) {
        if (axes->contains(node.inputs[i])) required[i] = Placement::Split(axes->at(node.inputs[i]));
      }
    }
    if (required.empty()) continue;
    if (node.op->signatures == nullptr) return Mixes();
    const KernelSpec spec = graph_.SpecOf(node);
    const int parts = static_cast<int>(std::min<int64_t>(given_, 1 << 30));
    const std::vector<Signature> signatures = node.op->signatures(spec, {parts});
    const auto plain = [&](Placement placement, const TensorType& type) {
      return placement.split() &&
             Normalized(placement, type.shape[placement.dim], parts) == Placement::Split(placement.dim);
    };
    const auto found = std::ranges::find_if(signatures, [&](const Signature& signature) {
      return std::ranges::all_of(required,
                                 [&](auto entry) {
                                   const Placement given = signature.inputs[entry.first];
                                   return plain(given, spec.inputs[entry.first]) &&
                                          given.dim == entry.second.dim;
                                 }) &&
             std::ranges::equal(signature.outputs, spec.outputs, plain);
    });
    if (found == signatures.end()) return Mixes();
    for (size_t i = 0; i < node.outputs.size(); ++i) inner[node.outputs[i]] = found->outputs[i].dim;
  }
  return absl::OkStatus();
}

absl::Status FixedBatch::FindAxis(ValueId value, ValueId expected) {
  const Shape shape = graph_.shape(value);
  const Shape exported = graph_.shape(expected);
  const int64_t axis = std::ranges::mismatch(shape, exported).in1 - shape.begin();
  ASSIGN_OR_RETURN(const Shape rescaled, Rescaled(exported, axis));
  if (rescaled != shape) return Mixes();
  axes_[value] = axis;
  return absl::OkStatus();
}

Lowered FixedBatch::Lower(const FileNode& node, const ValueIds& inputs, const Lowering& lowering) {
  const Origin plain = graph_.origin;
  // In the origin, the advice also reaches the errors that builders give.
  const std::string advice = absl::StrCat(", which was exported for a batch of ", exported_, " and is given ",
                                          given_, "; export it with a dynamic batch");
  if (IsRandom(node) && node.type != "Dropout" && state_.recorder.training()) {
    graph_.origin.location += advice;
    return Invalid("the samples might share these random numbers");
  }
  ValueIds stand_ins;
  bool batched = false;
  for (size_t i = 0; i < inputs.size(); ++i) {
    stand_ins.push_back(StandIn(inputs[i]));
    if (!axes_.contains(inputs[i]) || node.op->UseOf(i) == Use::kTypeOnly) continue;
    batched = true;
    if (node.op->UseOf(i) == Use::kEvaluated || node.op->UseOf(i) == Use::kSelecting) {
      graph_.origin.location += advice;
      return Invalid("its input ", i, " decides a shape");
    }
  }
  RETURN_IF_ERROR(graph_.status());
  ASSIGN_OR_RETURN(ValueIds expected, lowering(stand_ins, !batched && state_.recorder.training()));
  if (!batched) {
    if (node.type == "Expand" && expected[0] != inputs[0]) expanded_[expected[0]] = inputs[0];
    return expected;
  }

  graph_.origin.location += advice;
  const size_t first_node = graph_.nodes.size();
  ASSIGN_OR_RETURN(ValueIds outputs, LowerBatched(node, inputs, expected[0], lowering));
  RETURN_IF_ERROR(graph_.status());
  // Batch norm is meant to take statistics over whatever batch it gets.
  const bool norm =
      node.type == "BatchNormalization" && axes_.contains(inputs[0]) && axes_.at(inputs[0]) == 0;
  if (!norm) RETURN_IF_ERROR(CheckApart(first_node));
  for (size_t i = 0; i < (norm ? 1 : node.outputs.size()); ++i) {
    if (!node.outputs[i].empty()) RETURN_IF_ERROR(FindAxis(outputs[i], expected[i]));
  }
  for (size_t index = first_node; index < graph_.nodes.size(); ++index) graph_.nodes[index].origin = plain;
  return outputs;
}

}  // namespace sluice::onnx

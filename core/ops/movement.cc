#include <algorithm>

#include "core/ops/rules.h"

namespace sluice::ops {
namespace {

absl::StatusOr<Types> InferReshape(const KernelSpec& spec) {
  const TensorType& x = spec.inputs[0];
  const Shape& shape = spec.attrs.Ints("shape");
  if (ElementCount(shape) != x.size()) {
    return Invalid("Reshape input ", ToString(x.shape), " has ", x.size(), " elements, but ", ToString(shape),
                   " has ", ElementCount(shape));
  }
  return Types{{x.dtype, shape}};
}

ValueIds ReshapeGradient(Graph& graph, const GradientRequest& request) {
  return {Reshape(graph, request.output_grads[0], graph.shape(request.node.inputs[0]))};
}

// A split survives where both shapes cut the elements at the same places.
Signatures ReshapeShardings(const KernelSpec& spec, int parts) {
  const Shape& from = spec.inputs[0].shape;
  const Shape& to = spec.outputs[0].shape;
  const auto outer = [](const Shape& shape, int64_t dim) {
    return ElementCount({shape.begin(), shape.begin() + dim});
  };
  Signatures signatures{{{kPartial}, {kPartial}}};
  if (spec.inputs[0].size() == 0) return signatures;
  for (int64_t i = 0; i < std::ssize(from); ++i) {
    for (int64_t j = 0; j < std::ssize(to); ++j) {
      if (outer(from, i) == outer(to, j) &&
          (from[i] == to[j] || (from[i] % parts == 0 && to[j] % parts == 0))) {
        signatures.push_back({{Placement::Split(i)}, {Placement::Split(j)}});
      }
    }
  }
  return signatures;
}

std::vector<int64_t> Inverse(const std::vector<int64_t>& order) {
  std::vector<int64_t> inverse(order.size());
  for (int64_t i = 0; i < std::ssize(order); ++i) inverse[order[i]] = i;
  return inverse;
}

absl::StatusOr<Types> InferTranspose(const KernelSpec& spec) {
  const TensorType& x = spec.inputs[0];
  const Shape& order = spec.attrs.Ints("order");
  if (!std::ranges::is_permutation(order, Layout().Order(x.shape.size()))) {
    return Invalid("Transpose order ", ToString(order), " must name each axis of ", ToString(x.shape),
                   " once");
  }
  Shape shape;
  for (const int64_t axis : order) shape.push_back(x.shape[axis]);
  return Types{{x.dtype, shape}};
}

ValueIds TransposeGradient(Graph& graph, const GradientRequest& request) {
  return {Transpose(graph, request.output_grads[0], Inverse(request.node.attrs.Ints("order")))};
}

Signatures TransposeShardings(const KernelSpec& spec, int /*parts*/) {
  Signatures signatures{{{kPartial}, {kPartial}}};
  const Shape& order = spec.attrs.Ints("order");
  for (int64_t dim = 0; dim < std::ssize(order); ++dim) {
    signatures.push_back({{Placement::Split(order[dim])}, {Placement::Split(dim)}});
  }
  return signatures;
}

// Nothing moves: the output's layout says where the elements already are.
void TransposeLayouts(KernelSpec& spec, const Target& /*target*/) {
  const std::vector<int64_t> renamed = Inverse(spec.attrs.Ints("order"));
  std::vector<int64_t> order = spec.inputs[0].layout.Order(renamed.size());
  for (int64_t& axis : order) axis = renamed[axis];
  spec.outputs[0].layout = Layout(order);
}

absl::StatusOr<Types> InferBox(const KernelSpec& spec, const Shape& inner, const Shape& outer) {
  const Shape& starts = spec.attrs.Ints("starts");
  bool inside = inner.size() == outer.size() && starts.size() == outer.size();
  for (size_t i = 0; inside && i < outer.size(); ++i)
    inside = starts[i] >= 0 && starts[i] <= outer[i] - inner[i];
  if (!inside) {
    return Invalid(spec.op, ": the box ", ToString(inner), " at ", ToString(starts), " is not within ",
                   ToString(outer));
  }
  return Types{{spec.inputs[0].dtype, spec.attrs.Ints("shape")}};
}

absl::StatusOr<Types> InferSlice(const KernelSpec& spec) {
  return InferBox(spec, spec.attrs.Ints("shape"), spec.inputs[0].shape);
}

absl::StatusOr<Types> InferPad(const KernelSpec& spec) {
  return InferBox(spec, spec.inputs[0].shape, spec.attrs.Ints("shape"));
}

// Slice and pad are each other's gradient.
ValueIds BoxGradient(Graph& graph, const GradientRequest& request) {
  const Node& node = request.node;
  const auto opposite = node.op == &kSlice ? Pad : Slice;
  return {opposite(graph, request.output_grads[0], node.attrs.Ints("starts"), graph.shape(node.inputs[0]))};
}

Signatures BoxShardings(const KernelSpec& spec, int /*parts*/) {
  Signatures signatures{{{kPartial}, {kPartial}}};
  for (int64_t dim = 0; dim < spec.inputs[0].rank(); ++dim) {
    if (spec.inputs[0].shape[dim] == spec.outputs[0].shape[dim]) {
      signatures.push_back({{Placement::Split(dim)}, {Placement::Split(dim)}});
    }
  }
  return signatures;
}

}  // namespace

const OpDef kReshape{.name = "reshape",
                     .kind = OpKind::kView,
                     .infer = InferReshape,
                     .gradient = ReshapeGradient,
                     .signatures = ReshapeShardings};
const OpDef kTranspose{.name = "transpose",
                       .kind = OpKind::kView,
                       .infer = InferTranspose,
                       .gradient = TransposeGradient,
                       .signatures = TransposeShardings,
                       .layouts = TransposeLayouts};
const OpDef kSlice{.name = "slice", .infer = InferSlice, .gradient = BoxGradient, .signatures = BoxShardings};
const OpDef kPad{.name = "pad", .infer = InferPad, .gradient = BoxGradient, .signatures = BoxShardings};

ValueId Reshape(Graph& graph, ValueId x, const Shape& shape) {
  return graph.shape(x) == shape ? x : graph.Add(kReshape, {x}, {{"shape", shape}});
}

ValueId Transpose(Graph& graph, ValueId x, const std::vector<int64_t>& order) {
  return graph.Add(kTranspose, {x}, {{"order", order}});
}

ValueId Slice(Graph& graph, ValueId x, const Shape& starts, const Shape& shape) {
  return graph.Add(kSlice, {x}, {{"starts", starts}, {"shape", shape}});
}

ValueId Pad(Graph& graph, ValueId x, const Shape& starts, const Shape& shape) {
  return graph.Add(kPad, {x}, {{"starts", starts}, {"shape", shape}});
}

}  // namespace sluice::ops

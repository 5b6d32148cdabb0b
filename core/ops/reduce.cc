#include <algorithm>

#include "core/ops/rules.h"

namespace sluice::ops {
namespace {

absl::StatusOr<Types> InferReduce(const KernelSpec& spec) {
  const TensorType& x = spec.inputs[0];
  if (x.dtype != DType::kF32 && x.dtype != DType::kI64) {
    return Invalid(spec.op->name, " input is ", ToString(x), ", but must be f32 or i64; cast it first");
  }
  const Shape& axes = spec.attrs.As<ReduceAttrs>().axes;
  Shape shape = x.shape;
  for (size_t i = 0; i < axes.size(); ++i) {
    if (axes[i] < 0 || axes[i] >= x.rank() || (i > 0 && axes[i] <= axes[i - 1])) {
      return Invalid(spec.op->name, " axes ", ToString(axes), " must be distinct axes of ",
                     ToString(x.shape));
    }
    shape[axes[i]] = 1;
  }
  return Types{{x.dtype, shape}};
}

ValueIds SumGradient(Graph& graph, const GradientRequest& request) {
  return {BroadcastTo(graph, request.output_grads[0], graph.shape(request.node.inputs[0]))};
}

// Tied maxima share the gradient, as in torch.amax.
ValueIds MaxGradient(Graph& graph, const GradientRequest& request) {
  const Node& node = request.node;
  if (node.attrs.As<ReduceAttrs>().detached) return {kNoValue};
  const ValueId is_max = Map(graph, {node.inputs[0], node.outputs[0]},
                             [](const Scalars& x) { return Cast(x[0] == x[1], DType::kF32); });
  const ValueId ties = Reduce(graph, kReduceSum, is_max, node.attrs.As<ReduceAttrs>().axes);
  return {Map(graph, {is_max, request.output_grads[0], ties},
              [](const Scalars& x) { return x[0] * x[1] / x[2]; })};
}

Signatures KeptAxisShardings(const KernelSpec& spec, const Parts& /*parts*/) {
  Signatures signatures;
  for (int64_t dim = 0; dim < spec.inputs[0].rank(); ++dim) {
    if (std::ranges::count(spec.attrs.As<ReduceAttrs>().axes, dim) == 0) {
      signatures.push_back({{Placement::Split(dim)}, {Placement::Split(dim)}});
    }
  }
  return signatures;
}

Signatures SumShardings(const KernelSpec& spec, const Parts& parts) {
  Signatures signatures = KeptAxisShardings(spec, parts);
  for (const int64_t dim : spec.attrs.As<ReduceAttrs>().axes)
    signatures.push_back({{Placement::Split(dim)}, {kPartial}});
  signatures.push_back({{kPartial}, {kPartial}});
  return signatures;
}

// The order of its terms would depend on its neighbours, which may differ from rank to rank.
Streams UnlessReplicated(const KernelSpec& spec) {
  return spec.attrs.As<ReduceAttrs>().replicated ? Streams() : Streams{{0}};
}

// The 16-bit floats are reduced in f32.
ValueId AddReduction(Graph& graph, const OpDef& op, ValueId x, const Attrs& attrs) {
  const DType dtype = graph.type(x).dtype;
  if (SizeOf(dtype) != 2) return graph.Add(op, {x}, attrs);
  return Convert(graph, graph.Add(op, {Convert(graph, x, DType::kF32)}, attrs), dtype);
}

}  // namespace

const OpDef kReduceSum{.name = "reduce_sum",
                       .attrs = &kAttrsType<ReduceAttrs>,
                       .infer = InferReduce,
                       .gradient = SumGradient,
                       .signatures = SumShardings,
                       .layouts = KeepLayout,
                       .streams = UnlessReplicated};
const OpDef kReduceMax{.name = "reduce_max",
                       .attrs = &kAttrsType<ReduceAttrs>,
                       .infer = InferReduce,
                       .gradient = MaxGradient,
                       .signatures = KeptAxisShardings,
                       .layouts = KeepLayout,
                       .streams = UnlessReplicated};

ValueId Reduce(Graph& graph, const OpDef& op, ValueId x, std::vector<int64_t> axes) {
  if (axes.empty()) return x;
  std::ranges::sort(axes);
  return AddReduction(graph, op, x, ReduceAttrs{std::move(axes)});
}

ValueId DetachedMax(Graph& graph, ValueId x, int64_t axis) {
  return AddReduction(graph, kReduceMax, x, ReduceAttrs{.axes = {axis}, .detached = true});
}

ValueId SumAll(Graph& graph, ValueId x) { return SumTo(graph, x, {}); }

ValueId SumTo(Graph& graph, ValueId x, const Shape& shape) {
  const Shape whole = graph.shape(x);
  const int64_t added = std::ssize(whole) - std::ssize(shape);
  std::vector<int64_t> axes;
  for (int64_t axis = 0; added >= 0 && axis < std::ssize(whole); ++axis) {
    if (axis < added || shape[axis - added] != whole[axis]) axes.push_back(axis);
  }
  return Reshape(graph, Reduce(graph, kReduceSum, x, axes), shape);
}

}  // namespace sluice::ops

#include "core/ops/rules.h"

namespace sluice::ops {
namespace {

Shape HalfOf(Shape shape) {
  shape.back() /= 2;
  return shape;
}

absl::StatusOr<Types> InferRotate(const KernelSpec& spec) {
  const TensorType& x = spec.inputs[0];
  const TensorType& table = spec.inputs[1];
  RETURN_IF_ERROR(CheckFloatType("the rotary embedding's input", x));
  if (x.rank() == 0 || table.rank() == 0 || x.shape.back() != 2 * table.shape.back() ||
      table != spec.inputs[2] || table.dtype != DType::kF32 || !BroadcastsTo(table.shape, HalfOf(x.shape)))
    return Invalid(ToString(x), " cannot be turned by ", ToString(table), " and ", ToString(spec.inputs[2]));
  return Types{{x.dtype, x.shape}};
}

ValueIds RotateGradient(Graph& graph, const GradientRequest& request) {
  const ValueIds& inputs = request.node.inputs;
  return {graph.Add(kRotate, {request.output_grads[0], inputs[1], Map(graph, ScalarOp::kNeg, {inputs[2]})}),
          kNoValue, kNoValue};
}

Signatures RotateShardings(const KernelSpec& spec, const Parts& /*parts*/) {
  const TensorType& x = spec.inputs[0];
  const TensorType& table = spec.inputs[1];
  Signatures signatures;
  for (int64_t dim = 0; dim + 1 < x.rank(); ++dim) {
    const int64_t own = dim - (x.rank() - table.rank());
    const Placement angles =
        own >= 0 && table.shape[own] == x.shape[dim] ? Placement::Split(own) : kBroadcast;
    signatures.push_back({{Placement::Split(dim), angles, angles}, {Placement::Split(dim)}});
  }
  return signatures;
}

ValueIds ByHalves(Graph& graph, const Node& node) {
  const ValueId x = node.inputs[0];
  const Shape half = HalfOf(graph.shape(x));
  Shape starts(half.size());
  const ValueId first = Slice(graph, x, starts, half);
  starts.back() = half.back();
  const ValueId second = Slice(graph, x, starts, half);
  const auto times = [&](ValueId part, size_t table) {
    return Map(graph, ScalarOp::kMul, {Convert(graph, part, DType::kF32), node.inputs[table]});
  };
  const ValueIds turned{Map(graph, ScalarOp::kSub, {times(first, 1), times(second, 2)}),
                        Map(graph, ScalarOp::kAdd, {times(second, 1), times(first, 2)})};
  return {Convert(graph, Concat(graph, turned, std::ssize(half) - 1), graph.type(x).dtype)};
}

}  // namespace

const OpDef kRotate{.name = "rotate",
                    .precision = PrecisionClass::kAny,
                    .infer = InferRotate,
                    .gradient = RotateGradient,
                    .signatures = RotateShardings,
                    .in_place = [](const KernelSpec&) { return std::vector<InPlace>{{0, 0}}; },
                    .decomposition = ByHalves};

}  // namespace sluice::ops

#include <cmath>

#include "core/base/status.h"
#include "core/ops/composed.h"
#include "core/ops/norm.h"
#include "core/ops/rules.h"

namespace sluice::ops {
namespace {

absl::StatusOr<Types> InferGroupNorm(const KernelSpec& spec) {
  const auto [groups, eps] = spec.attrs.As<GroupNormAttrs>();
  const TensorType& x = spec.inputs[0];
  RETURN_IF_ERROR(CheckFloatType("GroupNorm input", x));
  if (x.rank() < 2) return Invalid("GroupNorm input ", ToString(x.shape), " must be [N,C,...]");
  if (groups < 1 || x.shape[1] % groups != 0)
    return Invalid("the ", x.shape[1], " channels of ", ToString(x.shape), " do not form ", groups,
                   " groups");
  if (!std::isfinite(eps) || eps < 0)
    return Invalid("GroupNorm eps is ", eps, ", but must be finite and not negative");
  const TensorType channels{DType::kF32, {x.shape[1]}};
  for (const size_t i : {1, 2}) {
    if (spec.inputs[i] != channels)
      return Invalid("GroupNorm input ", ToString(x.shape), " needs weights of ", ToString(channels),
                     ", not ", ToString(spec.inputs[i]));
  }
  return Types{{x.dtype, x.shape}};
}

absl::StatusOr<Types> InferGroupNormGrad(const KernelSpec& spec) {
  const TensorType& x = spec.inputs[1];
  const TensorType by_sample{DType::kF32, {x.shape[0], x.shape[1]}};
  return Types{{x.dtype, x.shape}, by_sample, by_sample};
}

ValueIds GroupNormGradient(Graph& graph, const GradientRequest& request) {
  const ValueIds& inputs = request.node.inputs;
  ValueIds grads =
      graph.Add(kGroupNormGrad, {request.output_grads[0], inputs[0], inputs[1]}, request.node.attrs, 3);
  for (const size_t i : {1, 2}) grads[i] = SumTo(graph, grads[i], graph.shape(inputs[i]));
  return grads;
}

Signatures SplitAllButWeights(const KernelSpec& spec, const Parts& /*parts*/) {
  Signature signature{.outputs = {spec.outputs.size(), kSplitBatch}};
  for (const TensorType& input : spec.inputs)
    signature.inputs.push_back(input.rank() > 1 ? kSplitBatch : kBroadcast);
  return {signature};
}

// Only the channels' means are regrouped, so the image keeps its shape and layout.
ValueIds GroupNormByParts(Graph& graph, const Node& node) {
  const GroupNormAttrs attrs = node.attrs.As<GroupNormAttrs>();
  const TensorType type = graph.type(node.inputs[0]);
  const Shape pixel_axes = AxisRange(2, type.rank());
  const Shape grouped{type.shape[0], attrs.groups, type.shape[1] / attrs.groups};
  const auto group_mean = [&](ValueId value) {
    const ValueId channels = Mean(graph, value, pixel_axes);
    const ValueId mean = Mean(graph, Reshape(graph, channels, grouped), {2});
    return Reshape(graph, BroadcastTo(graph, mean, grouped), graph.shape(channels));
  };
  const ValueId x = Convert(graph, node.inputs[0], DType::kF32);
  const ValueId centered = Map(graph, ScalarOp::kSub, {x, group_mean(x)});
  const ValueId variance = group_mean(Map(graph, ScalarOp::kMul, {centered, centered}));
  const ValueId scale = Map(graph, {PerChannel(graph, node.inputs[1], x), variance}, [&](const Scalars& v) {
    return v[0] / Apply(ScalarOp::kSqrt, v[1] + attrs.eps);
  });
  return {Map(graph, {centered, scale, PerChannel(graph, node.inputs[2], x)},
              [&](const Scalars& v) { return Cast(v[0] * v[1] + v[2], type.dtype); })};
}

}  // namespace

const OpDef kGroupNorm{.name = "group_norm",
                       .attrs = &kAttrsType<GroupNormAttrs>,
                       .precision = PrecisionClass::kAny,
                       .infer = InferGroupNorm,
                       .gradient = GroupNormGradient,
                       .signatures = SplitAllButWeights,
                       .layouts = UseChannelsLast,
                       .in_place = [](const KernelSpec&) { return std::vector<InPlace>{{0, 0}}; },
                       .decomposition = GroupNormByParts};

const OpDef kGroupNormGrad{
    .name = "group_norm_grad",
    .attrs = &kAttrsType<GroupNormAttrs>,
    .infer = InferGroupNormGrad,
    .signatures = SplitAllButWeights,
    .layouts = UseChannelsLast,
    .in_place = [](const KernelSpec&) { return std::vector<InPlace>{{0, 0}, {0, 1}}; }};

}  // namespace sluice::ops

#include "core/backend/target.h"
#include "core/ops/rules.h"

namespace sluice::ops {
namespace {

// What the weight was, if it is packed.
TensorType WeightOf(const KernelSpec& spec) {
  const std::optional<Shape>& packed = spec.attrs.As<Packing>().weight_shape;
  return packed ? TensorType{spec.inputs[0].dtype, *packed} : spec.inputs[1];
}

Types Result(const KernelSpec& spec, const Shape& shape) {
  return {{spec.attrs.As<Rounding>().f32_result ? DType::kF32 : spec.inputs[0].dtype, shape}};
}

absl::StatusOr<Types> InferConvGrad(const KernelSpec& spec) { return Result(spec, *spec.attrs.shape()); }

absl::StatusOr<Types> InferConv(const KernelSpec& spec) {
  const TensorType weight = WeightOf(spec);
  RETURN_IF_ERROR(CheckFloats("Conv2d input", spec.inputs[0], 4));
  RETURN_IF_ERROR(CheckFloats("Conv2d weight", weight, 4));
  const Shape& x = spec.inputs[0].shape;
  const Shape& w = weight.shape;
  const ConvAttrs& attrs = spec.attrs.As<ConvAttrs>();
  const int64_t groups = attrs.groups;
  if (groups < 1 || w[0] % groups != 0 || x[1] % groups != 0) {
    return Invalid("Conv2d has ", groups, " groups, which must divide its ", x[1], " input and ", w[0],
                   " output channels");
  }
  if (x[1] / groups != w[1]) {
    return Invalid("Conv2d input ", ToString(x), " has ", x[1], " channels, weight ", ToString(w),
                   " expects ", w[1] * groups);
  }
  const Shape& dilations = attrs.dilations;
  Shape window(2);
  for (size_t i = 0; i < 2; ++i) {
    if (dilations[i] < 1 || dilations[i] > 1 << 14)
      return Invalid("Conv2d dilation ", ToString(dilations), " must be from 1 to 16384");
    window[i] = (w[2 + i] - 1) * dilations[i] + 1;
  }
  ASSIGN_OR_RETURN(const Shape size, SlideWindow("Conv2d", x, window, {attrs.strides, attrs.pads}));
  return Result(spec, {x[0], w[0], size[0], size[1]});
}

ValueIds ConvGradient(Graph& graph, const GradientRequest& request) {
  const Node& node = request.node;
  const ValueId x = node.inputs[0];
  const ValueId w = node.inputs[1];
  const ValueId dy = request.output_grads[0];
  ValueIds grads(2, kNoValue);
  if (request.wanted[0]) grads[0] = graph.Add(kConvGradInput, {dy, w}, node.attrs.WithShape(graph.shape(x)));
  if (request.wanted[1]) grads[1] = graph.Add(kConvGradWeight, {x, dy}, node.attrs.WithShape(graph.shape(w)));
  return grads;
}

// A transposed convolution is linear in both operands, and its adjoint is the convolution.
ValueIds TransposedGradient(Graph& graph, const GradientRequest& request) {
  const ConvAttrs& attrs = request.node.attrs.As<ConvAttrs>();
  const ValueId x = request.node.inputs[0];
  const ValueId w = request.node.inputs[1];
  const ValueId dy = request.output_grads[0];
  ValueIds grads(2, kNoValue);
  if (request.wanted[0])
    grads[0] = Conv(graph, dy, w, {attrs.strides, attrs.pads}, attrs.dilations, attrs.groups);
  if (request.wanted[1])
    grads[1] = graph.Add(kConvGradWeight, {dy, x}, request.node.attrs.WithShape(graph.shape(w)));
  return grads;
}

// Channels can be split in a plain product of one group.
bool MaySplitChannels(const KernelSpec& spec) {
  const ConvAttrs& attrs = spec.attrs.As<ConvAttrs>();
  return attrs.groups == 1 && spec.inputs.size() == 2 && !attrs.packing.weight_shape && !attrs.epilogue.relu;
}

// kKept is the weight's axis of the channels that the result has; it sums over the other.
template <int64_t kKept>
Signatures SplitImagesOrChannels(const KernelSpec& spec, const Parts& /*parts*/) {
  std::vector<Placement> inputs{kSplitBatch, kBroadcast, kBroadcast, kSplitBatch};
  inputs.resize(spec.inputs.size());
  Signatures signatures{{inputs, {kSplitBatch}}};
  if (!MaySplitChannels(spec)) return signatures;
  signatures.push_back({{kBroadcast, Placement::Split(kKept)}, {kSplitChannels}});
  signatures.push_back({{kSplitChannels, Placement::Split(1 - kKept)}, {kPartial}});
  return signatures;
}

Signatures WeightGradientShardings(const KernelSpec& spec, const Parts& /*parts*/) {
  Signatures signatures{{{kSplitBatch, kSplitBatch}, {kPartial}}};
  if (!MaySplitChannels(spec)) return signatures;
  signatures.push_back({{kBroadcast, kSplitChannels}, {Placement::Split(0)}});
  signatures.push_back({{kSplitChannels, kBroadcast}, {Placement::Split(1)}});
  return signatures;
}

void ReadsWeight(KernelSpec& spec, const Target& target) {
  UseChannelsLast(spec, target);
  if (!spec.attrs.As<Packing>().weight_shape) spec.inputs[1].layout = target.properties().conv_weight_layout;
}

void WritesWeight(KernelSpec& spec, const Target& target) {
  UseChannelsLast(spec, target);
  spec.outputs[0].layout = target.properties().conv_weight_layout;
}

double ConvFlops(const TensorType& y, const TensorType& w) {
  return 2.0 * static_cast<double>(y.size()) * static_cast<double>(w.shape[1] * w.shape[2] * w.shape[3]);
}

}  // namespace

const OpDef kConv{.name = "conv",
                  .attrs = &kAttrsType<ConvAttrs>,
                  .precision = PrecisionClass::kLow,
                  .infer = InferConv,
                  .gradient = ConvGradient,
                  .signatures = SplitImagesOrChannels<0>,
                  .layouts = ReadsWeight,
                  .in_place = OverResidual,
                  .streams = ProductStreams,
                  .flops = [](const KernelSpec& spec) { return ConvFlops(spec.outputs[0], WeightOf(spec)); }};
const OpDef kConvGradInput{
    .name = "conv_grad_input",
    .attrs = &kAttrsType<ConvAttrs>,
    .precision = PrecisionClass::kLow,
    .infer = InferConvGrad,
    .gradient = TransposedGradient,
    .signatures = SplitImagesOrChannels<1>,
    .layouts = ReadsWeight,
    .in_place = OverResidual,
    .streams = ProductStreams,
    .flops = [](const KernelSpec& spec) { return ConvFlops(spec.inputs[0], WeightOf(spec)); }};
const OpDef kConvGradWeight{
    .name = "conv_grad_weight",
    .attrs = &kAttrsType<ConvAttrs>,
    .precision = PrecisionClass::kLow,
    .infer = InferConvGrad,
    .signatures = WeightGradientShardings,
    .layouts = WritesWeight,
    .flops = [](const KernelSpec& spec) { return ConvFlops(spec.inputs[1], spec.outputs[0]); }};

ValueId Conv(Graph& graph, ValueId x, ValueId weight, const Window& window, const Shape& dilations,
             int64_t groups) {
  // Only a rank's share of one may be.
  if (graph.type(weight).size() == 0)
    graph.Fail(Invalid("Conv2d weight ", ToString(graph.shape(weight)), " must not be empty"));
  return graph.Add(kConv, {x, weight}, ConvAttrs{window.strides, window.pads, dilations, groups});
}

}  // namespace sluice::ops

#include "core/ops/rules.h"

namespace sluice::ops {
namespace {

// Positions are computed in f32, as in PyTorch, and beyond this not all of them exist.
constexpr int64_t kMaxUpsampledSide = int64_t{1} << 24;

absl::StatusOr<Types> InferUpsample(const KernelSpec& spec) {
  const DType dtype = spec.inputs[0].dtype;
  const Shape& x = spec.inputs[0].shape;
  RETURN_IF_ERROR(CheckFloats("UpsampleNearest input", spec.inputs[0], 4));
  const Shape& y = *spec.attrs.shape();
  for (const int64_t side : {x[2], x[3], y[2], y[3]}) {
    if (side < 1 || side > kMaxUpsampledSide) {
      return Invalid("UpsampleNearest of ", ToString(x), " to ", ToString(y),
                     ": heights and widths must be from 1 to 2^24");
    }
  }
  return Types{{dtype, y}};
}

ValueIds UpsampleGradient(Graph& graph, const GradientRequest& request) {
  const Node& node = request.node;
  return {graph.Add(kUpsampleGrad, request.output_grads, node.attrs.WithShape(graph.shape(node.inputs[0])))};
}

// The kernels take either of the two usual layouts.
void UpsampleLayouts(KernelSpec& spec, const Target& /*target*/) {
  if (spec.inputs[0].layout != Layout::ChannelsLast(4)) spec.inputs[0].layout = Layout();
  spec.outputs[0].layout = spec.inputs[0].layout;
}

}  // namespace

const OpDef kUpsample{.name = "upsample",
                      .attrs = &kAttrsType<UpsampleAttrs>,
                      .precision = PrecisionClass::kAny,
                      .infer = InferUpsample,
                      .gradient = UpsampleGradient,
                      .signatures = SplitSamplesOrChannels,
                      .layouts = UpsampleLayouts};
const OpDef kUpsampleGrad{.name = "upsample_grad",
                          .attrs = &kAttrsType<UpsampleAttrs>,
                          .infer = InferUpsample,
                          .signatures = SplitSamplesOrChannels,
                          .layouts = UpsampleLayouts};

ValueId Upsample(Graph& graph, ValueId x, const Resampling& height, const Resampling& width) {
  Shape shape = graph.shape(x);
  shape.resize(2, 1);  // The shape rule refuses any rank but 4.
  shape.insert(shape.end(), {height.size, width.size});
  return graph.Add(kUpsample, {x}, UpsampleAttrs{shape, height.step, width.step});
}

}  // namespace sluice::ops

#include "core/ops/rules.h"

namespace sluice::ops {
namespace {

// The choice of a position in the window is stored in a byte.
constexpr int64_t kMaxWindowElements = 256;

absl::StatusOr<Types> InferMaxPool(const KernelSpec& spec) {
  RETURN_IF_ERROR(CheckFloats("MaxPool2d input", spec.inputs[0], 4));
  const Shape& x = spec.inputs[0].shape;
  const PoolAttrs& attrs = spec.attrs.As<PoolAttrs>();
  const Shape& window = attrs.window;
  const Shape& pads = attrs.pads;
  ASSIGN_OR_RETURN(const Shape size, SlideWindow("MaxPool2d", x, window, {attrs.strides, pads}));
  if (window[0] > kMaxWindowElements / window[1]) {
    return Invalid("MaxPool2d window ", ToString(window), " may have at most ", kMaxWindowElements,
                   " elements");
  }
  if (2 * pads[0] > window[0] || 2 * pads[1] > window[1]) {
    return Invalid("MaxPool2d padding ", ToString(pads), " must be at most half of the window ",
                   ToString(window));
  }
  const Shape shape{x[0], x[1], size[0], size[1]};
  const TensorType y{spec.inputs[0].dtype, shape};
  if (attrs.values_only) return Types{y};
  return Types{y, {DType::kU8, shape}};
}

absl::StatusOr<Types> InferMaxPoolGrad(const KernelSpec& spec) {
  return Types{{spec.inputs[0].dtype, *spec.attrs.shape()}};
}

ValueIds MaxPoolGradient(Graph& graph, const GradientRequest& request) {
  const Node& node = request.node;
  return {graph.Add(kMaxPoolGrad, {request.output_grads[0], node.outputs[1]},
                    node.attrs.WithShape(graph.shape(node.inputs[0])))};
}

}  // namespace

const OpDef kMaxPool{.name = "max_pool",
                     .attrs = &kAttrsType<PoolAttrs>,
                     .precision = PrecisionClass::kAny,
                     .infer = InferMaxPool,
                     .gradient = MaxPoolGradient,
                     .signatures = SplitSamplesOrChannels,
                     .layouts = UseChannelsLast};
const OpDef kMaxPoolGrad{.name = "max_pool_grad",
                         .attrs = &kAttrsType<PoolAttrs>,
                         .infer = InferMaxPoolGrad,
                         .signatures = SplitSamplesOrChannels,
                         .layouts = UseChannelsLast};

ValueId MaxPool(Graph& graph, ValueId x, const Shape& size, const Window& window) {
  return graph.Add(kMaxPool, {x}, PoolAttrs{size, window.strides, window.pads}, 2)[0];
}

}  // namespace sluice::ops

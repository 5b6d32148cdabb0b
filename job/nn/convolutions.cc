#include "job/nn/convolutions.h"

#include <algorithm>
#include <cmath>

#include "core/ops/build.h"
#include "job/recorder.h"

namespace sluice::nn {
namespace {

struct Layer {
  std::string_view name;
  size_t spatial_axes = 1;
  bool transposed = false;
};

Value Convolve(const Layer& layer, const Scope& scope, Value x, int64_t channels, int64_t kernel,
               const ConvTransposeOptions& options) {
  Recorder& recorder = Recorder::At(scope);
  const ValueId input = recorder.Id(x);
  const size_t axes = layer.spatial_axes;
  if (x.shape().size() != 2 + axes) {
    return recorder.Refuse(layer.name, " input ", ToString(x.shape()), " must be ",
                           axes == 1 ? "[N,C,L]" : "[N,C,H,W]");
  }
  const int64_t groups = options.groups;
  if (groups < 1 || x.dim(1) % groups != 0 || channels % groups != 0) {
    return recorder.Refuse(layer.name, " has ", groups, " groups, which must divide its ", x.dim(1),
                           " input and ", channels, " output channels");
  }
  if (options.padding < 0)
    return recorder.Refuse(layer.name, " has padding ", options.padding, ", which must not be negative");
  if (options.output_padding < 0 ||
      options.output_padding >= std::max({options.stride, options.dilation, int64_t{1}})) {
    return recorder.Refuse(layer.name, " has output_padding ", options.output_padding,
                           ", which must be from 0 and less than its stride or its dilation");
  }

  Shape shape = layer.transposed ? Shape{x.dim(1), channels / groups} : Shape{channels, x.dim(1) / groups};
  shape.resize(2 + axes, kernel);
  // PyTorch takes the fan-in from axis 1 of the weight, even where that counts outputs.
  const double fan_in = static_cast<double>(shape[1]) * std::pow(kernel, axes);
  const double bound = fan_in > 0 ? 1 / std::sqrt(fan_in) : 0;
  const Initializer uniform = Initializer::Uniform(-bound, bound);
  const ValueId weight = recorder.Id(
      scope.Parameter("weight", shape, options.weight_initializer ? *options.weight_initializer : uniform));
  const ValueId bias = options.bias ? recorder.Id(scope.Parameter("bias", {channels}, uniform)) : kNoValue;
  const ops::ConvGeometry geometry{Shape(axes, options.stride), Shape(axes, options.padding),
                                   Shape(axes, options.padding - options.output_padding),
                                   Shape(axes, options.dilation), groups};
  const auto convolve = layer.transposed ? ops::TransposedConvolution : ops::Convolution;
  return recorder.Wrap(convolve(recorder.graph(), input, weight, bias, geometry));
}

}  // namespace

Value Conv1d(const Scope& scope, Value x, int64_t channels, int64_t kernel, const Conv1dOptions& options) {
  return Convolve({"Conv1d", 1, false}, scope, x, channels, kernel,
                  {.stride = options.stride,
                   .padding = options.padding,
                   .dilation = options.dilation,
                   .groups = options.groups,
                   .bias = options.bias,
                   .weight_initializer = options.weight_initializer});
}

Value ConvTranspose1d(const Scope& scope, Value x, int64_t channels, int64_t kernel,
                      const ConvTransposeOptions& options) {
  return Convolve({"ConvTranspose1d", 1, true}, scope, x, channels, kernel, options);
}

Value ConvTranspose2d(const Scope& scope, Value x, int64_t channels, int64_t kernel,
                      const ConvTransposeOptions& options) {
  return Convolve({"ConvTranspose2d", 2, true}, scope, x, channels, kernel, options);
}

}  // namespace sluice::nn

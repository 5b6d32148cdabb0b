#include "job/nn/layers.h"

#include <algorithm>
#include <cmath>

#include "core/ops/build.h"
#include "core/ops/composed.h"
#include "core/ops/norm.h"
#include "job/nn/adapter.h"
#include "job/ops.h"
#include "job/record/recorder.h"

namespace sluice::nn {
namespace {

using ops::Scalars;

// What PyTorch's kaiming_uniform_(a = sqrt(5)) comes to.
Initializer DefaultInitializer(double fan_in) {
  const double bound = fan_in > 0 ? 1 / std::sqrt(fan_in) : 0;
  return Initializer::Uniform(-bound, bound);
}

Value PlainLinear(const Scope& scope, Value x, int64_t features, const LinearOptions& options) {
  Recorder& recorder = Recorder::At(scope);
  Graph& graph = recorder.graph();
  const ValueId input = recorder.Id(x);
  const int64_t width = x.dim(-1);
  const Initializer uniform = DefaultInitializer(static_cast<double>(width));
  const Value weight = scope.Parameter("weight", {features, width},
                                       options.weight_initializer ? *options.weight_initializer : uniform);
  const ValueId y = ops::MatMulRows(graph, input, recorder.Id(weight), true);
  if (!options.bias) return recorder.Wrap(y);
  return recorder.Wrap(
      ops::Map(graph, ScalarOp::kAdd, {y, recorder.Id(scope.Parameter("bias", {features}, uniform))}));
}

struct ConvKind {
  std::string_view name;
  size_t spatial_axes = 1;
  bool transposed = false;
};

Value Convolve(const ConvKind& layer, const Scope& scope, Value x, int64_t channels, int64_t kernel,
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
  const Initializer uniform = DefaultInitializer(static_cast<double>(shape[1]) * std::pow(kernel, axes));
  const ValueId weight = recorder.Id(
      scope.Parameter("weight", shape, options.weight_initializer ? *options.weight_initializer : uniform));
  const ValueId bias = options.bias ? recorder.Id(scope.Parameter("bias", {channels}, uniform)) : kNoValue;
  const ops::ConvGeometry geometry{Shape(axes, options.stride), Shape(axes, options.padding),
                                   Shape(axes, options.padding - options.output_padding),
                                   Shape(axes, options.dilation), groups};
  const auto convolve = layer.transposed ? ops::TransposedConvolution : ops::Convolution;
  return recorder.Wrap(convolve(recorder.graph(), input, weight, bias, geometry));
}

ConvTransposeOptions WithNoOutputPadding(const Conv2dOptions& options) {
  return {.stride = options.stride,
          .padding = options.padding,
          .dilation = options.dilation,
          .groups = options.groups,
          .bias = options.bias,
          .weight_initializer = options.weight_initializer};
}

constexpr int64_t kMostResampledSide = 1 << 14;

bool IsResampled(Value x) {
  return x.shape().size() == 4 && std::min(x.dim(2), x.dim(3)) >= 1 &&
         std::max(x.dim(2), x.dim(3)) <= kMostResampledSide;
}

ops::Taps LinearTaps(int64_t sources, int64_t results, bool align_corners) {
  const auto last = static_cast<double>(sources - 1);
  const double step = align_corners ? last / std::max<double>(static_cast<double>(results - 1), 1)
                                    : (last + 1) / static_cast<double>(results);
  ops::Taps taps(results);
  for (int64_t i = 0; i < results; ++i) {
    const auto result = static_cast<double>(i);
    const double place = std::clamp(align_corners ? result * step : (result + 0.5) * step - 0.5, 0.0, last);
    const double beyond = place - std::floor(place);
    taps[i].emplace_back(static_cast<int64_t>(place), 1 - beyond);
    if (beyond > 0) taps[i].emplace_back(static_cast<int64_t>(place) + 1, beyond);
  }
  return taps;
}

// `draws` broadcasts to x.
Value Drop(std::string_view layer, const Scope& scope, Value x, double rate, const Shape& draws) {
  Recorder& recorder = Recorder::At(scope);
  const ValueId input = recorder.Id(x);
  if (!(rate >= 0 && rate <= 1))
    return recorder.Refuse(layer, "'s rate is ", rate, ", but must be from 0 to 1");
  if (!recorder.training() || rate == 0) return x;
  return recorder.Wrap(ops::Map(recorder.graph(), {input, recorder.Uniform(draws)}, [&](const Scalars& v) {
    return Select(v[1] < rate, v[0].Like(0), v[0] * (rate < 1 ? 1 / (1 - rate) : 0));
  }));
}

}  // namespace

Value Linear(const Scope& scope, Value x, int64_t features, const LinearOptions& options) {
  return WithAdapter(scope, x, PlainLinear(scope, x, features, options));
}

Value WithAdapter(const Scope& scope, Value x, Value y) {
  const LoraOptions* lora = Recorder::At(scope).AdapterOfLayer();
  if (lora == nullptr) return y;
  const Value low = PlainLinear(scope / kLoraDown, Dropout(scope / "lora_dropout", x, lora->dropout),
                                lora->rank, {.bias = false});
  return y + PlainLinear(scope / kLoraUp, low * (lora->alpha / static_cast<double>(lora->rank)), y.dim(-1),
                         {.bias = false, .weight_initializer = Initializer::Constant(0)});
}

Value Conv1d(const Scope& scope, Value x, int64_t channels, int64_t kernel, const Conv1dOptions& options) {
  return Convolve({"Conv1d", 1, false}, scope, x, channels, kernel, WithNoOutputPadding(options));
}

Value Conv2d(const Scope& scope, Value x, int64_t channels, int64_t kernel, const Conv2dOptions& options) {
  return Convolve({"Conv2d", 2, false}, scope, x, channels, kernel, WithNoOutputPadding(options));
}

Value ConvTranspose1d(const Scope& scope, Value x, int64_t channels, int64_t kernel,
                      const ConvTransposeOptions& options) {
  return Convolve({"ConvTranspose1d", 1, true}, scope, x, channels, kernel, options);
}

Value ConvTranspose2d(const Scope& scope, Value x, int64_t channels, int64_t kernel,
                      const ConvTransposeOptions& options) {
  return Convolve({"ConvTranspose2d", 2, true}, scope, x, channels, kernel, options);
}

Value BatchNorm(const Scope& scope, Value x, const BatchNormOptions& options) {
  Recorder& recorder = Recorder::At(scope);
  Graph& graph = recorder.graph();
  const ValueId input = recorder.Id(x);
  if (!(options.eps > 0 && options.momentum >= 0 && options.momentum <= 1)) {
    return recorder.Refuse("BatchNorm has eps ", options.eps, " and momentum ", options.momentum,
                           "; eps must be above 0, and momentum from 0 to 1");
  }
  const Shape channels{x.dim(1)};
  const Initializer zero = Initializer::Constant(0);
  const ValueId gamma =
      recorder.Id(scope.Parameter("weight", channels, Initializer::Constant(options.initial_scale)));
  const ValueId beta = recorder.Id(scope.Parameter("bias", channels, zero));
  const ValueId mean = recorder.Id(scope.Statistic("running_mean", channels, zero));
  const ValueId variance = recorder.Id(scope.Statistic("running_var", channels, Initializer::Constant(1)));
  const ValueId batches = recorder.Id(scope.Statistic("num_batches_tracked", {}, zero, DType::kI64));

  if (!scope.training() || (recorder.Freezes("weight") && recorder.Freezes("bias")))
    return recorder.Wrap(ops::Normalize(graph, input, gamma, beta, mean, variance, options.eps));
  const ops::BatchNormResult result =
      ops::BatchNorm(graph, input, gamma, beta, options.eps, recorder.batch_norm_groups());
  const ValueIds running = ops::MapMany(
      graph, {mean, result.mean, variance, result.variance}, [&](ExprBuilder&, const Scalars& v) {
        const double kept = 1 - options.momentum;
        return Scalars{kept * v[0] + options.momentum * v[1], kept * v[2] + options.momentum * v[3]};
      });
  scope.Assign("running_mean", recorder.Wrap(running[0]));
  scope.Assign("running_var", recorder.Wrap(running[1]));
  scope.Assign("num_batches_tracked",
               recorder.Wrap(ops::Map(graph, {batches}, [](const Scalars& v) { return v[0] + 1; })));
  return recorder.Wrap(result.y);
}

Value GroupNorm(const Scope& scope, Value x, int64_t groups, const GroupNormOptions& options) {
  Recorder& recorder = Recorder::At(scope);
  const Shape channels{x.dim(1)};
  const auto weight = [&](std::string_view name, double first) {
    return options.affine ? recorder.Id(scope.Parameter(name, channels, Initializer::Constant(first)))
                          : ops::Fill(recorder.graph(), channels, DType::kF32, first);
  };
  return recorder.Wrap(recorder.graph().Add(ops::kGroupNorm,
                                            {recorder.Id(x), weight("weight", 1), weight("bias", 0)},
                                            ops::GroupNormAttrs{groups, options.eps}));
}

Value Dropout(const Scope& scope, Value x, double rate) { return Drop("Dropout", scope, x, rate, x.shape()); }

Value DropPath(const Scope& scope, Value x, double rate) {
  Shape samples(x.shape().size(), 1);
  if (!samples.empty()) samples[0] = x.dim(0);
  return Drop("DropPath", scope, x, rate, samples);
}

Value MaxPool2d(Value x, int64_t window, const PoolOptions& options, Caller caller) {
  Recorder& recorder = Recorder::At(x, caller);
  return recorder.Wrap(ops::MaxPool(recorder.graph(), recorder.Id(x), Shape(2, window),
                                    {Shape(2, options.stride.value_or(window)), Shape(2, options.padding)}));
}

Value AvgPool2d(Value x, int64_t window, const PoolOptions& options, bool count_include_pad, Caller caller) {
  Recorder& recorder = Recorder::At(x, caller);
  const ValueId input = recorder.Id(x);
  const int64_t stride = options.stride.value_or(window);
  const int64_t padding = options.padding;
  if (!IsResampled(x) || window < 1 || window > kMostResampledSide || stride < 1 || padding < 0 ||
      padding > window / 2 || window > std::min(x.dim(2), x.dim(3)) + 2 * padding) {
    return recorder.Refuse(
        "AvgPool2d has the input ", ToString(x.shape()), ", window ", window, ", stride ", stride,
        " and padding ", padding, "; it needs [N,C,H,W] with sides up to ", kMostResampledSide,
        ", a window that fits, a stride of at least 1, and padding of at most half the window");
  }
  const auto taps = [&](int64_t size) {
    return ops::PoolingTaps(
        {size, (size + 2 * padding - window) / stride + 1, window, stride, padding, padding},
        count_include_pad);
  };
  return recorder.Wrap(ops::Resample(recorder.graph(), input, taps(x.dim(2)), taps(x.dim(3))));
}

Value ResizeBilinear(Value x, int64_t height, int64_t width, bool align_corners, Caller caller) {
  Recorder& recorder = Recorder::At(x, caller);
  const ValueId input = recorder.Id(x);
  if (!IsResampled(x) || std::min(height, width) < 1 || std::max(height, width) > kMostResampledSide) {
    return recorder.Refuse("ResizeBilinear of ", ToString(x.shape()), " to ", height, "x", width,
                           " needs [N,C,H,W], and sides from 1 to ", kMostResampledSide);
  }
  return recorder.Wrap(ops::Resample(recorder.graph(), input, LinearTaps(x.dim(2), height, align_corners),
                                     LinearTaps(x.dim(3), width, align_corners)));
}

Value UpsampleNearest(Value x, double scale, Caller caller) {
  Recorder& recorder = Recorder::At(x, caller);
  const ValueId input = recorder.Id(x);
  if (!(scale > 0 && scale <= 0x1p14))
    return recorder.Refuse("UpsampleNearest's scale is ", scale, ", but must be above 0 and at most 16384");
  const auto axis = [&](int dim) {
    return ops::Resampling{static_cast<int64_t>(static_cast<double>(x.dim(dim)) * scale),
                           static_cast<float>(1 / scale)};
  };
  return recorder.Wrap(ops::Upsample(recorder.graph(), input, axis(-2), axis(-1)));
}

Value UpsampleNearestTo(Value x, int64_t height, int64_t width, Caller caller) {
  Recorder& recorder = Recorder::At(x, caller);
  const ValueId input = recorder.Id(x);
  const auto axis = [&](int dim, int64_t size) {
    return ops::Resampling{size,
                           static_cast<float>(x.dim(dim)) / static_cast<float>(std::max<int64_t>(size, 1))};
  };
  return recorder.Wrap(ops::Upsample(recorder.graph(), input, axis(-2, height), axis(-1, width)));
}

Value GlobalAveragePool(Value x, Caller caller) {
  if (x.shape().size() != 4) {
    return Recorder::At(x, caller).Refuse("GlobalAveragePool input ", ToString(x.shape()),
                                          " must be [N,C,H,W]");
  }
  return Mean({x, caller}, {2, 3});
}

}  // namespace sluice::nn

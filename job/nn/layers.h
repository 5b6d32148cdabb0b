// Layers, with PyTorch's variable names, weight layouts and default initialisation. Images are NCHW.
#pragma once

#include <cstdint>
#include <optional>

#include "job/scope.h"

namespace sluice::nn {

struct LinearOptions {
  bool bias = true;
  std::optional<Initializer> weight_initializer;
};
// Over the last axis.
Value Linear(const Scope& scope, Value x, int64_t features, const LinearOptions& options = {});

struct Conv2dOptions {
  int64_t stride = 1;
  int64_t padding = 0;
  int64_t dilation = 1;
  int64_t groups = 1;
  bool bias = true;
  std::optional<Initializer> weight_initializer;
};
Value Conv2d(const Scope& scope, Value x, int64_t channels, int64_t kernel,
             const Conv2dOptions& options = {});

using Conv1dOptions = Conv2dOptions;
// Over [N,C,L]. The weight is [channels, C/groups, kernel].
Value Conv1d(const Scope& scope, Value x, int64_t channels, int64_t kernel,
             const Conv1dOptions& options = {});

struct ConvTransposeOptions {
  int64_t stride = 1;
  int64_t padding = 0;
  // Added to the far end of each side of the result. It must be less than the stride or the dilation.
  int64_t output_padding = 0;
  int64_t dilation = 1;
  int64_t groups = 1;
  bool bias = true;
  std::optional<Initializer> weight_initializer;
};
// Over [N,C,L] and [N,C,H,W]. The weight is [C, channels/groups, kernel...]. Each side becomes
// (side - 1) * stride - 2 * padding + dilation * (kernel - 1) + output_padding + 1.
Value ConvTranspose1d(const Scope& scope, Value x, int64_t channels, int64_t kernel,
                      const ConvTransposeOptions& options = {});
Value ConvTranspose2d(const Scope& scope, Value x, int64_t channels, int64_t kernel,
                      const ConvTransposeOptions& options = {});

struct BatchNormOptions {
  double eps = 1e-5;
  double momentum = 0.1;
  double initial_scale = 1;
};
// Over axis 1 of [N,C,...]. In training each rank's share of the batch is normalised by its own statistics,
// unless the job asks for SyncBatchNorm. With its weight and bias frozen, it runs as in evaluation.
Value BatchNorm(const Scope& scope, Value x, const BatchNormOptions& options = {});

struct GroupNormOptions {
  double eps = 1e-5;
  bool affine = true;
};
// Over each of `groups` runs of a sample's channels in [N,C,...].
Value GroupNorm(const Scope& scope, Value x, int64_t groups, const GroupNormOptions& options = {});

// In training, zeroes each element with the probability `rate`, and scales up the others. The draws depend on
// the seed, the scope and the step, and not on the number of ranks.
Value Dropout(const Scope& scope, Value x, double rate);

// Stochastic depth, as timm's DropPath: the same for whole samples.
Value DropPath(const Scope& scope, Value x, double rate);

struct PoolOptions {
  std::optional<int64_t> stride;  // The window's size by default.
  int64_t padding = 0;
};
Value MaxPool2d(Value x, int64_t window, const PoolOptions& options = {}, Caller caller = Caller::current());

// Its divisor counts the padding, unless told otherwise.
Value AvgPool2d(Value x, int64_t window, const PoolOptions& options = {}, bool count_include_pad = true,
                Caller caller = Caller::current());

// PyTorch's interpolate(mode="bilinear"), to a size.
Value ResizeBilinear(Value x, int64_t height, int64_t width, bool align_corners = false,
                     Caller caller = Caller::current());

// PyTorch's interpolate(mode="nearest"): by a scale, which may be below 1, or to a size. Each side becomes
// floor(side * scale), and pixel i is pixel floor(i / scale) of x.
Value UpsampleNearest(Value x, double scale, Caller caller = Caller::current());
Value UpsampleNearestTo(Value x, int64_t height, int64_t width, Caller caller = Caller::current());

// [N,C,H,W] -> [N,C]
Value GlobalAveragePool(Value x, Caller caller = Caller::current());

}  // namespace sluice::nn

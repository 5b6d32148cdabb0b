// Convolution layers besides Conv2d, with PyTorch's variable names, weight layouts and default
// initialisation.
#pragma once

#include <cstdint>
#include <optional>

#include "job/nn/layers.h"
#include "job/scope.h"

namespace sluice::nn {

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

}  // namespace sluice::nn

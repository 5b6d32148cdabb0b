// The built-in models.
#pragma once

#include <cstdint>
#include <vector>

#include "job/scope.h"

namespace sluice::models {

// Linear layers with ReLU between them, over the flattened samples. `widths` lists the input's size, the
// hidden sizes and the output's. The names are nn.Sequential's: "0.weight", "2.weight" and so on.
Value Mlp(const Scope& scope, Value x, const std::vector<int64_t>& widths);

struct ResNetOptions {
  enum class Stem : uint8_t {
    kImageNet,  // A 7x7 convolution of stride 2, then max pooling.
    kSmall,     // A 3x3 convolution of stride 2.
    kCifar,     // A 3x3 convolution of stride 1.
  };

  // 18 or 34 for basic blocks; 50, 101 or 152 for bottlenecks.
  int depth = 50;
  int64_t classes = 1000;
  // The blocks in each stage, in place of the depth's. Each stage after the first halves the image and
  // doubles the width.
  std::vector<int64_t> blocks;
  int64_t width = 64;
  int64_t channels = 3;
  Stem stem = Stem::kImageNet;
  // Starts each block as the identity.
  bool zero_init_residual = false;
};
// Logits for images of any size, under torchvision's names.
Value ResNet(const Scope& scope, Value images, const ResNetOptions& options = {});

}  // namespace sluice::models

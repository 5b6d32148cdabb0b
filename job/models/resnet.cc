#include <algorithm>
#include <cmath>
#include <map>

#include "absl/strings/str_cat.h"
#include "core/base/status.h"
#include "job/models/models.h"
#include "job/nn/layers.h"
#include "job/ops.h"

namespace sluice::models {
namespace {

constexpr int kFirstBottleneckDepth = 50;
constexpr int64_t kBottleneckExpansion = 4;

absl::StatusOr<std::vector<int64_t>> BlocksPerStage(const ResNetOptions& options) {
  const std::map<int, std::vector<int64_t>> by_depth = {
      {18, {2, 2, 2, 2}}, {34, {3, 4, 6, 3}}, {50, {3, 4, 6, 3}}, {101, {3, 4, 23, 3}}, {152, {3, 8, 36, 3}}};
  if (!by_depth.contains(options.depth))
    return Invalid("ResNet's depth is ", options.depth, ", but must be 18, 34, 50, 101 or 152");
  if (options.blocks.empty()) return by_depth.at(options.depth);
  if (options.blocks.size() > 16 || std::ranges::min(options.blocks) < 1 ||
      std::ranges::max(options.blocks) > 1000) {
    return Invalid("ResNet's blocks are ", ToString(options.blocks),
                   ", but must be at most 16 stages of 1 to 1000");
  }
  return options.blocks;
}

absl::Status CheckSizes(const ResNetOptions& options, const Shape& images) {
  if (options.width < 1 || options.width > 1 << 24 || options.classes < 1) {
    return Invalid("ResNet has width ", options.width, " and ", options.classes,
                   " classes; both must be positive, and the width at most 2^24");
  }
  if (images.size() != 4) return Invalid("ResNet's input ", ToString(images), " must be images [N,C,H,W]");
  if (images[1] != options.channels) {
    return Invalid("ResNet's input ", ToString(images), " has ", images[1],
                   " channels, but its `channels` is ", options.channels);
  }
  return absl::OkStatus();
}

// With torchvision's initialisation: Kaiming normal, by fan-out.
Value Conv(const Scope& scope, Value x, int64_t channels, int64_t kernel, int64_t stride = 1) {
  const double deviation = std::sqrt(2.0 / static_cast<double>(channels * kernel * kernel));
  return nn::Conv2d(scope, x, channels, kernel,
                    {.stride = stride,
                     .padding = kernel / 2,
                     .bias = false,
                     .weight_initializer = Initializer::Normal(0, deviation)});
}

Value Stem(const Scope& scope, Value x, const ResNetOptions& options) {
  const bool imagenet = options.stem == ResNetOptions::Stem::kImageNet;
  x = Conv(scope / "conv1", x, options.width, imagenet ? 7 : 3,
           options.stem == ResNetOptions::Stem::kCifar ? 1 : 2);
  x = Relu(nn::BatchNorm(scope / "bn1", x));
  return imagenet ? nn::MaxPool2d(x, 3, {.stride = 2, .padding = 1}) : x;
}

Value Block(const Scope& scope, Value x, int64_t width, int64_t stride, const ResNetOptions& options) {
  const nn::BatchNormOptions last_norm{.initial_scale = options.zero_init_residual ? 0.0 : 1.0};
  Value y;
  if (options.depth < kFirstBottleneckDepth) {
    y = Relu(nn::BatchNorm(scope / "bn1", Conv(scope / "conv1", x, width, 3, stride)));
    y = nn::BatchNorm(scope / "bn2", Conv(scope / "conv2", y, width, 3), last_norm);
  } else {
    y = Relu(nn::BatchNorm(scope / "bn1", Conv(scope / "conv1", x, width, 1)));
    y = Relu(nn::BatchNorm(scope / "bn2", Conv(scope / "conv2", y, width, 3, stride)));
    y = nn::BatchNorm(scope / "bn3", Conv(scope / "conv3", y, width * kBottleneckExpansion, 1), last_norm);
  }
  if (stride != 1 || x.dim(1) != y.dim(1)) {
    x = nn::BatchNorm(scope / "downsample" / 1, Conv(scope / "downsample" / 0, x, y.dim(1), 1, stride));
  }
  return Relu(y + x);
}

}  // namespace

Value ResNet(const Scope& scope, Value images, const ResNetOptions& options) {
  const absl::StatusOr<std::vector<int64_t>> blocks = BlocksPerStage(options);
  if (const absl::Status status = blocks.ok() ? CheckSizes(options, images.shape()) : blocks.status();
      !status.ok()) {
    scope.Fail(status.message());
    return {};
  }
  Value x = Stem(scope, images, options);
  for (size_t stage = 0; stage < blocks->size(); ++stage) {
    for (int64_t block = 0; block < (*blocks)[stage]; ++block) {
      const int64_t stride = stage > 0 && block == 0 ? 2 : 1;
      x = Block(scope / absl::StrCat("layer", stage + 1) / block, x, options.width << stage, stride, options);
    }
  }
  return nn::Linear(scope / "fc", nn::GlobalAveragePool(x), options.classes);
}

}  // namespace sluice::models

#pragma once

#include <cstdint>

namespace sluice {

// As in torch.nn.functional.grid_sample.
struct GridSampleOptions {
  enum class Mode : uint8_t { kBilinear, kNearest, kBicubic };
  enum class Padding : uint8_t { kZeros, kBorder, kReflection };

  Mode mode = Mode::kBilinear;
  Padding padding = Padding::kZeros;
  bool align_corners = false;
};

}  // namespace sluice

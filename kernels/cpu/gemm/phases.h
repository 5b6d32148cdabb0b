// A convolution or its input's gradient, as products of patches with some of the weights' taps.
#pragma once

#include <span>
#include <vector>

#include "kernels/cpu/gemm/conv_shape.h"

namespace sluice::cpu {

// Steps through the rows of a patch matrix.
struct Point {
  Point(const Patches& patches, int64_t row)
      : image(row / patches.x.points / patches.y.points),
        y(row / patches.x.points % patches.y.points),
        x(row % patches.x.points) {}

  void Advance(const Patches& patches) {
    if (++x < patches.x.points) return;
    x = 0;
    if (++y < patches.y.points) return;
    y = 0;
    ++image;
  }

  int64_t image;
  int64_t y;
  int64_t x;
};

// Where a tap reads, from the first tap's pixel.
struct Tap {
  int64_t y = 0;
  int64_t x = 0;
  int64_t offset = 0;
  int64_t weight = 0;  // Which of the weights' taps it multiplies by.
};

struct ConvPhase {
  // Point p writes the pixel first + p * step.
  struct Results {
    int64_t pixels = 0;
    int64_t first = 0;
    int64_t step = 1;
  };

  Patches patches;
  std::vector<Tap> taps;
  Results y;
  Results x;

  // Counted over all images.
  int64_t ResultPixel(const Point& point) const {
    return (point.image * y.pixels + y.first + point.y * y.step) * x.pixels + x.first + point.x * x.step;
  }
};

// The forward pass is one phase. The input pixels that are equal modulo the stride get their gradient through
// the same taps, so each such set is a convolution of dy with stride 1. It may have no taps. `channels` are
// those of the images that are read.
std::vector<ConvPhase> PhasesOf(const ConvShape& shape, bool gradient, int64_t channels);

// Writes where each of `taps` finds its channels, to pointers that lie `stride` apart. Padding finds `zeros`.
inline void FindTaps(const Patches& patches, const float* images, const Point& point,
                     std::span<const Tap> taps, const float* zeros, const float** pointers, int64_t stride) {
  const auto [y, x, channels] = patches;
  const int64_t top = y.origin + point.y * y.step;
  const int64_t left = x.origin + point.x * x.step;
  const int64_t corner = ((point.image * y.pixels + top) * x.pixels + left) * channels;
  const auto within = [](int64_t pixel, int64_t pixels) {
    return static_cast<uint64_t>(pixel) < static_cast<uint64_t>(pixels);
  };
  const bool inside = top >= 0 && left >= 0 && top + (y.taps - 1) * y.tap_step < y.pixels &&
                      left + (x.taps - 1) * x.tap_step < x.pixels;
  if (inside) {
    for (size_t i = 0; i < taps.size(); ++i) pointers[i * stride] = images + (corner + taps[i].offset);
    return;
  }
  for (const Tap& tap : taps) {
    *pointers = within(top + tap.y, y.pixels) && within(left + tap.x, x.pixels)
                    ? images + (corner + tap.offset)
                    : zeros;
    pointers += stride;
  }
}

}  // namespace sluice::cpu

// Mixup and cutmix, as timm's: one draw serves a whole batch.
#pragma once

#include <cstdint>

#include "job/data/image/image.h"

namespace sluice::image {

struct Blend {
  // Each is the alpha of a beta distribution, or 0 for none. With both, either is taken half of the time.
  static Blend Draw(double mixup, double cutmix, Size size, uint64_t key);

  // Gives each of two samples its part of the other. Each has `planes` images of `size`, with `depth` values
  // in a pixel.
  void Apply(float* first, float* second, int64_t planes, int64_t depth) const;

  Size size;
  float share = 1;  // Of a sample's own.
  bool cuts = false;
  Box box;  // That is swapped, if so.
};

}  // namespace sluice::image

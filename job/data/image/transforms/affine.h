// Affine warps, as Pillow's Image.transform.
#pragma once

#include <array>
#include <cstdint>

#include "job/data/image/recipe.h"
#include "job/data/image/transforms/scratch.h"
#include "job/data/image/transforms/vector/loops.h"

namespace sluice::image {

using Colour = std::array<uint8_t, kChannels>;

// Point (x, y) of the result is point (xx * x + xy * y + x0, yx * x + yy * y + y0) of the source. The centre
// of the top left pixel is (0.5, 0.5).
struct Affine {
  double xx = 1;
  double xy = 0;
  double x0 = 0;
  double yx = 0;
  double yy = 1;
  double y0 = 0;
};

// Anticlockwise, about the middle.
Affine Rotation(double degrees, Size size);

class Warper {
 public:
  // `fill` is for what comes from outside the source.
  Warper(const PixelLoops& loops, Filter filter, Colour fill);

  void Warp(const Affine& map, const View& image);

 private:
  View CopyWithBorder(const View& image);
  void Sample(const View& source, const Walk& walk, int pixels, uint8_t* to) const;

  const PixelLoops& loops_;
  Colour fill_;
  std::array<int16_t, 4 << kPhaseBits> phases_;
  Scratch<uint8_t> copy_;
  Scratch<uint8_t> filled_row_;
};

}  // namespace sluice::image

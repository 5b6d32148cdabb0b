// Changes of colour, as in Pillow's ImageOps and ImageEnhance. All work in place, on rows without gaps.
#pragma once

#include <cstdint>

#include "job/data/image/image.h"
#include "job/data/image/transforms/scratch.h"
#include "job/data/image/transforms/vector/loops.h"

namespace sluice::image {

// Stretches each channel to the full range.
void AutoContrast(const View& image);
// Flattens each channel's histogram.
void Equalize(const View& image);
// Keeps the top `bits`.
void Posterize(int bits, const View& image);
// Inverts values from `threshold` up.
void Solarize(int threshold, const View& image);
// Adds to the values below 128.
void SolarizeAdd(int amount, const View& image);

// A factor of 1 changes nothing, 0 takes the quality away, and more than 1 exaggerates it.
class Enhancer {
 public:
  explicit Enhancer(const PixelLoops& loops) : loops_(loops) {}

  void Saturation(float factor, const View& image);
  void Contrast(float factor, const View& image);
  void Brightness(float factor, const View& image);
  void Sharpness(float factor, const View& image);

 private:
  uint8_t* Grey(const View& image);
  void BlendWithLevel(int level, float factor, const View& image);

  const PixelLoops& loops_;
  Scratch<uint8_t> base_;
};

}  // namespace sluice::image

// RandAugment (Cubuk et al.), as timm's rand-m9-mstd0.5-inc1.
#pragma once

#include <cstdint>
#include <optional>

#include "job/data/image/transforms/affine.h"
#include "job/data/image/transforms/colour.h"
#include "job/data/image/transforms/random.h"

namespace sluice::image {

enum class Operation : uint8_t {
  kAutoContrast,
  kEqualize,
  kInvert,
  kRotate,
  kPosterize,
  kSolarize,
  kSolarizeAdd,
  kSaturation,
  kContrast,
  kBrightness,
  kSharpness,
  kShearX,
  kShearY,
  kTranslateX,
  kTranslateY,
};
inline constexpr int kOperations = static_cast<int>(Operation::kTranslateY) + 1;

struct Augmentation {
  Operation operation;
  double magnitude;  // From 0 to 10.
  bool negative;     // For the operations that have a direction.
};

// An image gets so many draws, of which half give nothing.
inline constexpr int kAugmentationDraws = 2;
std::optional<Augmentation> DrawAugmentation(Random& random);

class Augmenter {
 public:
  Augmenter(const PixelLoops& loops, Filter filter, Colour fill)
      : warper_(loops, filter, fill), enhancer_(loops) {}

  // In place, on rows without gaps.
  void Apply(const Augmentation& augmentation, const View& image);

 private:
  Warper warper_;
  Enhancer enhancer_;
};

}  // namespace sluice::image

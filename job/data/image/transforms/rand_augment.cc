#include "job/data/image/transforms/rand_augment.h"

#include <algorithm>

namespace sluice::image {
namespace {

constexpr double kMeanMagnitude = 9;
constexpr double kMagnitudeDeviation = 0.5;
constexpr double kFullMagnitude = 10;

}  // namespace

std::optional<Augmentation> DrawAugmentation(Random& random) {
  if (random.Chance(0.5)) return std::nullopt;
  const auto operation = static_cast<Operation>(random.Below(kOperations));
  const double magnitude = kMeanMagnitude + kMagnitudeDeviation * random.Normal();
  return Augmentation{operation, std::clamp(magnitude, 0.0, kFullMagnitude), random.Chance(0.5)};
}

void Augmenter::Apply(const Augmentation& augmentation, const View& image) {
  const double strength = augmentation.magnitude / kFullMagnitude;
  const double directed = augmentation.negative ? -strength : strength;
  const auto factor = static_cast<float>(std::max(0.1, 1 + directed * 0.9));
  const double shear = directed * 0.3;
  const double translation = directed * 0.45;
  switch (augmentation.operation) {
    case Operation::kAutoContrast:
      return AutoContrast(image);
    case Operation::kEqualize:
      return Equalize(image);
    case Operation::kInvert:
      return Solarize(0, image);
    case Operation::kRotate:
      return warper_.Warp(Rotation(directed * 30, image.size), image);
    case Operation::kPosterize:
      return Posterize(4 - static_cast<int>(strength * 4), image);
    case Operation::kSolarize:
      return Solarize(256 - static_cast<int>(strength * 256), image);
    case Operation::kSolarizeAdd:
      return SolarizeAdd(static_cast<int>(strength * 110), image);
    case Operation::kSaturation:
      return enhancer_.Saturation(factor, image);
    case Operation::kContrast:
      return enhancer_.Contrast(factor, image);
    case Operation::kBrightness:
      return enhancer_.Brightness(factor, image);
    case Operation::kSharpness:
      return enhancer_.Sharpness(factor, image);
    case Operation::kShearX:
      return warper_.Warp({.xy = shear}, image);
    case Operation::kShearY:
      return warper_.Warp({.yx = shear}, image);
    case Operation::kTranslateX:
      return warper_.Warp({.x0 = translation * image.size.width}, image);
    case Operation::kTranslateY:
      return warper_.Warp({.y0 = translation * image.size.height}, image);
  }
}

}  // namespace sluice::image

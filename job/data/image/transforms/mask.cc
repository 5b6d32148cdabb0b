#include "job/data/image/mask.h"

#include <algorithm>

#include "core/base/status.h"
#include "job/data/image/transforms/crops.h"

namespace sluice::image {
namespace {

// The source pixel under the middle of each result.
std::vector<int> NearestPixels(const Sampling& axis) {
  std::vector<int> pixels(axis.count);
  for (int i = 0; i < axis.count; ++i) {
    const double middle = axis.origin + (static_cast<double>(axis.first + i) + 0.5) * axis.scale;
    pixels[i] = std::clamp(static_cast<int>(middle), axis.begin, axis.end - 1);
  }
  if (axis.reversed) std::ranges::reverse(pixels);
  return pixels;
}

CentreCrop PlaceMask(const Recipe& recipe, Size image, uint64_t key) {
  if (recipe.kind != Recipe::Kind::kCropFlip)
    return PlaceCentreCrop(image, recipe.resize, recipe.size,
                           recipe.kind == Recipe::Kind::kPadFlip ? DrawShift(key, recipe.padding) : Shift());
  Random random(key);
  const auto [box, flip] = DrawFlippedCrop(image, random);
  CentreCrop crop;
  crop.across = CropSampling(box.left, box.width, image.width, recipe.size.width, flip);
  crop.down = CropSampling(box.top, box.height, image.height, recipe.size.height, false);
  crop.covered = {0, 0, recipe.size.width, recipe.size.height};
  return crop;
}

}  // namespace

absl::Status PrepareMask(const Recipe& recipe, std::string_view file, Size image, uint64_t key,
                         const MaskLabels& meaning, std::span<int64_t> labels) {
  ASSIGN_OR_RETURN(std::vector<uint16_t> mask, DecodeMask(file, image));
  if (meaning.white_is_one &&
      std::ranges::all_of(mask, [](uint16_t level) { return level == 0 || level == kWhite; }))
    std::ranges::replace(mask, kWhite, 1);
  const CentreCrop crop = PlaceMask(recipe, image, key);
  std::ranges::fill(labels, meaning.outside);
  const std::vector<int> columns = NearestPixels(crop.across);
  for (int64_t y = crop.covered.top; const int64_t row : NearestPixels(crop.down)) {
    std::ranges::transform(columns, labels.begin() + y++ * recipe.size.width + crop.covered.left,
                           [&](int column) { return mask[row * image.width + column]; });
  }
  return absl::OkStatus();
}

}  // namespace sluice::image

// Masks for segmentation: PNG files of grey levels or of palette indices, which are the labels.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "job/data/image/recipe.h"

namespace sluice::image {

// Row after row. The mask must have the size of its `image`.
absl::StatusOr<std::vector<uint16_t>> DecodeMask(std::string_view file, Size image);

inline constexpr uint16_t kWhite = 255;

struct MaskLabels {
  int64_t outside = 0;        // Of padding.
  bool white_is_one = false;  // In a mask that is all black and white.
};

// Crops, resizes and flips it as a Preparer does its image for `key`, by the nearest pixel. Not for kSwin.
absl::Status PrepareMask(const Recipe& recipe, std::string_view file, Size image, uint64_t key,
                         const MaskLabels& meaning, std::span<int64_t> labels);

}  // namespace sluice::image

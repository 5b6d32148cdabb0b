// Checks what is asked for images, and works out the rest.
#pragma once

#include <optional>
#include <vector>

#include "job/data/image/recipe.h"
#include "job/data/sources/stock_source.h"

namespace sluice {

// With a value for each channel.
struct Normalisation {
  // `usual` stands in for a list that is empty.
  static absl::StatusOr<Normalisation> Of(const std::vector<double>& mean, const std::vector<double>& std,
                                          Normalisation usual, const Labels& labels);

  std::vector<float> mean;
  std::vector<float> std;
};

absl::Status CheckPadding(std::optional<int> padding, const Labels& labels);
absl::StatusOr<image::Recipe> RecipeOf(const sources::ImageOptions& options, const Labels& labels);

}  // namespace sluice

#include "job/data/sources/image_options.h"

#include <algorithm>
#include <cmath>

#include "core/base/status.h"
#include "kernels/cpu/runtime/isa.h"

namespace sluice {
namespace {

constexpr int kMostSide = 8192;

absl::Status CheckRange(const std::string& label, int64_t value, int64_t least, int64_t most) {
  if (value >= least && value <= most) return absl::OkStatus();
  return Annotate(label, Invalid("it is ", value, ", but must be from ", least, " to ", most));
}

absl::Status Spread(const std::vector<double>& given, double above, std::vector<float>& values) {
  if (given.empty()) return absl::OkStatus();
  if (given.size() != 1 && given.size() != values.size()) {
    return Invalid("it has ", given.size(),
                   " values, but needs one, or one for each of the images' channels, which are ",
                   values.size());
  }
  for (size_t i = 0; i < values.size(); ++i) {
    values[i] = static_cast<float>(given[i % given.size()]);
    if (!std::isfinite(values[i]) || values[i] <= above)
      return Invalid("it has the value ", values[i], ", but must be finite and above ", above);
  }
  return absl::OkStatus();
}

image::Recipe::Kind RecipeKindOf(const sources::ImageOptions& options) {
  using enum image::Recipe::Kind;
  if (options.augment == sources::ImageOptions::Augment::kNone) return kCentreCrop;
  if (options.augment == sources::ImageOptions::Augment::kSwin) return kSwin;
  return options.padding ? kPadFlip : kCropFlip;
}

}  // namespace

absl::StatusOr<Normalisation> Normalisation::Of(const std::vector<double>& mean,
                                                const std::vector<double>& std, Normalisation usual,
                                                const Labels& labels) {
  RETURN_IF_ERROR(Annotate(labels("data.image.mean"), Spread(mean, -HUGE_VAL, usual.mean)));
  RETURN_IF_ERROR(Annotate(labels("data.image.std"), Spread(std, 0, usual.std)));
  return usual;
}

absl::Status CheckPadding(std::optional<int> padding, const Labels& labels) {
  return CheckRange(labels("data.image.padding"), padding.value_or(0), 0, kMostSide);
}

absl::StatusOr<image::Recipe> RecipeOf(const sources::ImageOptions& options, const Labels& labels) {
  constexpr double kCentreShare = 0.875;  // 224 of 256.
  constexpr int64_t kMostPixels = 700'000'000;
  constexpr int kMostThreads = 1024;
  // Later, a misspelt SLUICE_CPU_ISA would pass for each image's own fault.
  RETURN_IF_ERROR(cpu::ChooseVectorCode().status());
  image::Recipe recipe{.kind = RecipeKindOf(options),
                       .size = {options.width.value_or(options.size), options.size},
                       .padding = options.padding.value_or(0),
                       .decoding = {options.exif_orientation, options.max_pixels}};
  for (const int side : {recipe.size.height, recipe.size.width})
    RETURN_IF_ERROR(CheckRange(labels("data.image.size"), side, 1, kMostSide));
  RETURN_IF_ERROR(CheckRange(labels("data.image.max_pixels"), options.max_pixels, 1, kMostPixels));
  RETURN_IF_ERROR(CheckRange(labels("data.threads"), options.threads.value_or(1), 1, kMostThreads));
  RETURN_IF_ERROR(CheckPadding(options.padding, labels));
  if (options.padding && recipe.kind != image::Recipe::Kind::kPadFlip)
    return Annotate(labels("data.image.padding"), Invalid("only the augmentation crop_flip pads"));
  const int longer = std::max(recipe.size.width, recipe.size.height);
  recipe.resize = options.resize.value_or(static_cast<int>(longer / kCentreShare));
  if (recipe.resize < longer)
    return Annotate(labels("data.image.resize"),
                    Invalid("it is ", recipe.resize, ", but must be at least the crop's size, ", longer));
  RETURN_IF_ERROR(CheckRange(labels("data.image.resize"), recipe.resize, 1, int64_t{2} * kMostSide));
  if (options.interpolation == sources::ImageOptions::Interpolation::kBicubic)
    recipe.filter = image::Filter::kBicubic;
  const Normalisation usual{{recipe.mean.begin(), recipe.mean.end()}, {recipe.std.begin(), recipe.std.end()}};
  ASSIGN_OR_RETURN(const Normalisation chosen, Normalisation::Of(options.mean, options.std, usual, labels));
  std::ranges::copy(chosen.mean, recipe.mean.begin());
  std::ranges::copy(chosen.std, recipe.std.begin());
  return recipe;
}

}  // namespace sluice

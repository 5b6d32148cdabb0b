#include "job/setup/image_settings.h"

#include <algorithm>
#include <array>

#include "core/base/status.h"
#include "kernels/cpu/runtime/isa.h"

namespace sluice {
namespace {

using image::kChannels;
using image::Recipe;

constexpr double kCentreShare = 0.875;  // 224 of 256.

absl::StatusOr<image::Size> SizeFor(const JobFile& file, const JobModel& model) {
  const config::Image& keys = file.job.data().image();
  const int side = keys.has_size() ? keys.size() : Recipe().size.width;
  const Shape& sample = model.traits().sample;
  if (const std::string& key = model.traits().flat_sample_key; !key.empty()) {
    const int64_t values = int64_t{kChannels} * side * side;
    if (sample[0] == values) return image::Size{side, side};
    return file.places.Blame(model.key() + "." + key,
                             Invalid("the first width is ", sample[0], ", but a photograph of ", side, "x",
                                     side, " in 3 channels has ", values, " values; see data.image.size"));
  }
  if (!IsFloat(model.input_type()) || sample.size() != 3 || (sample[0] != kChannels && sample[0] != -1)) {
    return file.places.Blame(
        model.key(), Invalid("photographs are floats in 3 channels, [3,height,width], but the model takes ",
                             NameOf(model.input_type()), ToString(sample), " for each sample"));
  }
  constexpr int64_t kMostSide = 8192;
  if (std::ranges::max(sample) > kMostSide || std::ranges::count(sample, 0) > 0) {
    return file.places.Blame(model.key(), Invalid("the model takes images of ", ToString(sample),
                                                  ", but each side must be from 1 to ", kMostSide));
  }
  const auto own = [&](int64_t size) { return size == -1 ? side : static_cast<int>(size); };
  const image::Size size{.width = own(sample[2]), .height = own(sample[1])};
  if (!keys.has_size() || size == image::Size{side, side}) return size;
  return file.places.Blame(
      "data.image.size",
      Invalid("it is ", side, ", but ", model.key(), " takes only images of ", size.width, "x", size.height));
}

Recipe::Kind KindOf(const config::Data& data, Mode mode) {
  if (mode == Mode::kEvaluate || data.augment() == config::Data::NONE) return Recipe::Kind::kCentreCrop;
  if (data.augment() == config::Data::SWIN) return Recipe::Kind::kSwin;
  return data.image().has_padding() ? Recipe::Kind::kPadFlip : Recipe::Kind::kCropFlip;
}

absl::Status Override(const JobFile& file, std::string_view name, std::array<float, kChannels>& values) {
  ASSIGN_OR_RETURN(const std::vector<float> chosen, PerChannel(file, name, {values.begin(), values.end()}));
  std::ranges::copy(chosen, values.begin());
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Recipe> RecipeOf(const JobFile& file, const JobModel& model, Mode mode) {
  const config::Data& data = file.job.data();
  const config::Image& keys = data.image();
  RETURN_IF_ERROR(CheckPaddingIsUsed(file));
  // Later, a misspelt SLUICE_CPU_ISA would pass for each image's own fault.
  RETURN_IF_ERROR(cpu::ChooseVectorCode().status());
  Recipe recipe{.kind = KindOf(data, mode), .decoding = {keys.exif_orientation(), keys.max_pixels()}};
  if (recipe.kind == Recipe::Kind::kPadFlip) recipe.padding = keys.padding();

  ASSIGN_OR_RETURN(recipe.size, SizeFor(file, model));
  const int longer = std::max(recipe.size.width, recipe.size.height);
  recipe.resize = keys.has_resize() ? keys.resize() : static_cast<int>(longer / kCentreShare);
  if (recipe.resize < longer) {
    return file.places.Blame(
        "data.image.resize",
        Invalid("it is ", recipe.resize, ", but must be at least the crop's size, ", longer));
  }
  const bool bicubic = keys.has_interpolation() ? keys.interpolation() == config::Image::BICUBIC
                                                : data.augment() == config::Data::SWIN;
  recipe.filter = bicubic ? image::Filter::kBicubic : image::Filter::kBilinear;
  RETURN_IF_ERROR(Override(file, "mean", recipe.mean));
  RETURN_IF_ERROR(Override(file, "std", recipe.std));
  return recipe;
}

absl::StatusOr<std::vector<float>> PerChannel(const JobFile& file, std::string_view name,
                                              std::vector<float> otherwise) {
  const config::Image& keys = file.job.data().image();
  const auto& given = name == "mean" ? keys.mean() : keys.std();
  if (given.empty()) return otherwise;
  const auto channels = static_cast<int>(otherwise.size());
  if (given.size() != 1 && given.size() != channels) {
    return file.places.Blame(
        absl::StrCat("data.image.", name),
        Invalid("it has ", given.size(), " values, but needs one, or one for each of the ",
                "images' channels, which are ", channels));
  }
  for (int i = 0; i < channels; ++i) otherwise[i] = static_cast<float>(given[i % given.size()]);
  return otherwise;
}

absl::Status CheckPaddingIsUsed(const JobFile& file) {
  const config::Data& data = file.job.data();
  if (!data.image().has_padding() || data.augment() == config::Data::CROP_FLIP) return absl::OkStatus();
  return file.places.Blame("data.image.padding", Invalid("only data.augment: crop_flip pads"));
}

}  // namespace sluice

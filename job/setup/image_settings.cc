#include "job/setup/image_settings.h"

#include <algorithm>

#include "core/base/status.h"
#include "job/data/sources/image_options.h"

namespace sluice {
namespace {

using image::kChannels;
using image::Recipe;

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

}  // namespace

sources::ImageOptions ImageOptionsOf(const config::Data& data, Mode mode) {
  using Options = sources::ImageOptions;
  const config::Image& keys = data.image();
  const bool bicubic = keys.has_interpolation() ? keys.interpolation() == config::Image::BICUBIC
                                                : data.augment() == config::Data::SWIN;
  Options options{
      .interpolation = bicubic ? Options::Interpolation::kBicubic : Options::Interpolation::kBilinear,
      .mean = {keys.mean().begin(), keys.mean().end()},
      .std = {keys.std().begin(), keys.std().end()},
      .exif_orientation = keys.exif_orientation(),
      .max_pixels = keys.max_pixels(),
      .skip_unreadable = keys.skip_unreadable()};
  if (keys.has_resize()) options.resize = keys.resize();
  if (data.has_threads()) options.threads = data.threads();
  if (mode == Mode::kEvaluate) return options;
  constexpr Options::Augment kAugments[config::Data::Augment_ARRAYSIZE] = {
      Options::Augment::kNone, Options::Augment::kCropFlip, Options::Augment::kSwin};
  options.augment = kAugments[data.augment()];
  if (keys.has_padding()) options.padding = keys.padding();
  return options;
}

absl::StatusOr<sources::ImageOptions> PhotoOptionsOf(const JobFile& file, const JobModel& model, Mode mode) {
  RETURN_IF_ERROR(CheckPaddingIsUsed(file));
  sources::ImageOptions options = ImageOptionsOf(file.job.data(), mode);
  ASSIGN_OR_RETURN(const image::Size size, SizeFor(file, model));
  options.size = size.height;
  options.width = size.width;
  return options;
}

absl::StatusOr<Recipe> RecipeOf(const JobFile& file, const JobModel& model, Mode mode) {
  ASSIGN_OR_RETURN(const sources::ImageOptions options, PhotoOptionsOf(file, model, mode));
  return RecipeOf(options, [&](std::string_view key) { return file.places.Label(std::string(key)); });
}

absl::Status CheckPaddingIsUsed(const JobFile& file) {
  const config::Data& data = file.job.data();
  if (!data.image().has_padding() || data.augment() == config::Data::CROP_FLIP) return absl::OkStatus();
  return file.places.Blame("data.image.padding", Invalid("only data.augment: crop_flip pads"));
}

}  // namespace sluice

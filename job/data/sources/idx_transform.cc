#include "job/data/sources/idx_transform.h"

#include <cstring>

#include "core/base/status.h"
#include "job/data/batches.h"
#include "job/data/image/recipe.h"
#include "job/setup/image_settings.h"

namespace sluice {
namespace {

constexpr int kUsualPadding = 4;

}  // namespace

absl::StatusOr<std::optional<IdxTransform>> IdxTransform::Of(const JobFile& file, Mode mode,
                                                             const Shape& sample, DType dtype) {
  const config::Image& keys = file.job.data().image();
  const bool shifts = mode == Mode::kTrain && file.job.data().augment() == config::Data::CROP_FLIP;
  if (!shifts && keys.mean().empty() && keys.std().empty()) return std::nullopt;
  if (sample.size() != 3 || !IsFloat(dtype)) {
    return file.places.Blame(shifts ? "data.augment" : "data.image",
                             Invalid("it needs floats of [channels,height,width], but the model gets ",
                                     NameOf(dtype), ToString(sample), " for each sample"));
  }
  IdxTransform transform;
  transform.seed_ = file.job.seed();
  if (shifts) transform.padding_ = keys.has_padding() ? keys.padding() : kUsualPadding;
  ASSIGN_OR_RETURN(transform.mean_, PerChannel(file, "mean", std::vector<float>(sample[0], 0)));
  ASSIGN_OR_RETURN(transform.std_, PerChannel(file, "std", std::vector<float>(sample[0], 1)));
  return transform;
}

void IdxTransform::Apply(const Tensor& images, std::span<const int64_t> samples, int64_t epoch,
                         const Tensor& rows) const {
  if (rows.size() == 0) return;
  const int64_t height = images.shape()[2];
  const int64_t width = images.shape()[3];
  const Tensor floats = rows.dtype() == DType::kF32 ? rows : Tensor(DType::kF32, rows.shape());
  const float* plane = images.values<float>().data();
  float* out = floats.values<float>().data();
  for (const int64_t sample : samples) {
    const image::Shift shift =
        padding_ ? image::DrawShift(AugmentationKey(seed_, epoch, sample), *padding_) : image::Shift();
    for (size_t channel = 0; channel < mean_.size(); ++channel, plane += height * width) {
      for (int64_t y = shift.dy; y < height + shift.dy; ++y) {
        for (int64_t column = 0; column < width; ++column) {
          const int64_t x = (shift.flip ? width - 1 - column : column) + shift.dx;
          const bool inside = y >= 0 && y < height && x >= 0 && x < width;
          *out++ = ((inside ? plane[y * width + x] : 0) - mean_[channel]) / std_[channel];
        }
      }
    }
  }
  if (floats.data() != rows.data()) std::memcpy(rows.data(), floats.Cast(rows.dtype()).data(), rows.bytes());
}

}  // namespace sluice

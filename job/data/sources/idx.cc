// The source `idx`.
#include <cstring>

#include "core/base/status.h"
#include "job/data/batches.h"
#include "job/data/sources/array_source.h"
#include "job/data/sources/image_options.h"

namespace sluice {
namespace {

class IdxSource final : public ArraySource {
 public:
  IdxSource(Arrays arrays, sources::IdxOptions options, Labels labels)
      : ArraySource(std::move(arrays), Storage::kMemory),
        options_(std::move(options)),
        labels_(std::move(labels)) {}

  absl::Status Accept(const Columns& wanted) const override {
    if (!transforms() || !wanted.contains(kInput)) return absl::OkStatus();
    const auto& [dtype, sample] = wanted.at(kInput);
    if (sample.size() != 3 || !IsFloat(dtype)) {
      return Annotate(labels_(options_.padding ? "data.augment" : "data.image"),
                      Invalid("it needs floats of [channels,height,width], but the model gets ",
                              NameOf(dtype), ToString(sample), " for each sample"));
    }
    RETURN_IF_ERROR(CheckPadding(options_.padding, labels_));
    return Normalisation::Of(options_.mean, options_.std, Identity(), labels_).status();
  }

  absl::Status Load(const Needs& needs) override {
    seed_ = needs.seed;
    if (transforms() && columns().contains(kInput)) {
      ASSIGN_OR_RETURN(normalisation_, Normalisation::Of(options_.mean, options_.std, Identity(), labels_));
    }
    return ArraySource::Load(needs);
  }

  absl::Status Read(std::span<const int64_t> samples, int64_t epoch, const Tensors& rows) const override {
    if (!transforms() || !rows.contains(kInput)) return ArraySource::Read(samples, epoch, rows);
    Tensors read = rows;
    read[kInput] = Tensor(DType::kF32, rows.at(kInput).shape());
    RETURN_IF_ERROR(ArraySource::Read(samples, epoch, read));
    Transform(read[kInput], samples, epoch, rows.at(kInput));
    return absl::OkStatus();
  }

 private:
  bool transforms() const { return options_.padding || !options_.mean.empty() || !options_.std.empty(); }

  Normalisation Identity() const {
    const int64_t channels = columns().at(kInput).shape[0];
    return {std::vector<float>(channels, 0), std::vector<float>(channels, 1)};
  }

  // Shifts, flips and normalises f32 [N,C,H,W].
  void Transform(const Tensor& images, std::span<const int64_t> samples, int64_t epoch,
                 const Tensor& rows) const {
    if (rows.size() == 0) return;
    const int64_t height = images.shape()[2];
    const int64_t width = images.shape()[3];
    const Tensor floats = rows.dtype() == DType::kF32 ? rows : Tensor(DType::kF32, rows.shape());
    const float* plane = images.values<float>().data();
    float* out = floats.values<float>().data();
    for (const int64_t sample : samples) {
      const image::Shift shift =
          options_.padding ? image::DrawShift(AugmentationKey(seed_, epoch, sample), *options_.padding)
                           : image::Shift();
      for (size_t channel = 0; channel < normalisation_.mean.size(); ++channel, plane += height * width) {
        for (int64_t y = shift.dy; y < height + shift.dy; ++y) {
          for (int64_t column = 0; column < width; ++column) {
            const int64_t x = (shift.flip ? width - 1 - column : column) + shift.dx;
            const bool inside = y >= 0 && y < height && x >= 0 && x < width;
            *out++ = ((inside ? plane[y * width + x] : 0) - normalisation_.mean[channel]) /
                     normalisation_.std[channel];
          }
        }
      }
    }
    if (floats.data() != rows.data())
      std::memcpy(rows.data(), floats.Cast(rows.dtype()).data(), rows.bytes());
  }

  sources::IdxOptions options_;
  Labels labels_;
  uint64_t seed_ = 0;
  Normalisation normalisation_;
};

OpenedSource OpenIdx(const std::string& images, const std::string& targets,
                     const sources::IdxOptions& options, const Labels& labels) {
  ArraySource::Arrays arrays;
  arrays[kInput] = {labels("images"), images, OpenIdxImages(images), DType::kF32};
  ArraySource::Array& target = arrays[kTarget] = {labels("labels"), targets, OpenIdxLabels(targets)};
  if (target.column.ok() && !IsFloat((*target.column)->dtype())) target.given_as = DType::kI64;
  return ArraySource::Whole(std::make_shared<IdxSource>(std::move(arrays), options, labels));
}

OpenedSource OpenIdxOfJob(const SourceKind::Request& request) {
  constexpr int kUsualPadding = 4;
  sources::IdxOptions options{.mean = request.image.mean, .std = request.image.std};
  if (request.image.augment == sources::ImageOptions::Augment::kCropFlip)
    options.padding = request.image.padding.value_or(kUsualPadding);
  return OpenIdx(request.keys.idx().images(), request.keys.idx().labels(), options, request.labels);
}

const bool kIdxIsKnown = RegisterSource({"idx", SourceKind::Content::kHeldImages, OpenIdxOfJob});

}  // namespace

OpenedSource sources::Idx(const std::string& images, const std::string& labels, const IdxOptions& options) {
  return OpenIdx(images, labels, options, PlainLabel);
}

}  // namespace sluice

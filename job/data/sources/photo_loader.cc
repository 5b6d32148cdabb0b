#include "job/data/sources/photo_loader.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <string>

#include "core/base/status.h"
#include "job/data/batches.h"
#include "job/data/changes.h"
#include "job/data/image/mask.h"
#include "job/nn/losses.h"

namespace sluice {
namespace {

using image::kChannels;

// Null if this rank does not read that input.
template <typename T>
T* ElementsOf(const Tensors& rows, const char* name) {
  const auto found = rows.find(name);
  if (found == rows.end() || found->second.dtype() != DTypeOf<T>()) return nullptr;
  return static_cast<T*>(found->second.data());
}

// One sample's place in the batch, as one of these or as neither.
struct Destination {
  uint8_t* pixels = nullptr;
  float* values = nullptr;
};

// Rounded to a byte in both forms, so that all devices train alike.
void FillWithMean(const image::Recipe& recipe, Destination to) {
  for (int channel = 0; channel < kChannels; ++channel) {
    const float level = std::round(recipe.mean[channel] * 255);
    for (int64_t i = channel; i < recipe.size.pixels() * kChannels; i += kChannels) {
      if (to.pixels != nullptr) to.pixels[i] = static_cast<uint8_t>(level);
      if (to.values != nullptr) to.values[i] = (level / 255 - recipe.mean[channel]) / recipe.std[channel];
    }
  }
}

bool IsUnreadable(const absl::Status& status) {
  return absl::IsInvalidArgument(status) && CauseOf(status).kind != Cause::Kind::kChangedInUse;
}

void WriteEdges(const image::Box& box, int64_t row, const Tensors& rows) {
  const int edges[] = {box.left, box.top, box.left + box.width, box.top + box.height};
  for (size_t i = 0; i < std::size(edges); ++i) {
    if (auto* edge = ElementsOf<float>(rows, kErasedEdges[i])) edge[row] = static_cast<float>(edges[i]);
  }
}

}  // namespace

class PhotoLoader::Worker {
 public:
  Worker(const ImageSet& images, const Options& options)
      : images_(images), options_(options), preparer_(options.recipe) {}

  // Returns the box that is left for the device to treat as noise.
  absl::StatusOr<image::Box> Prepare(int64_t sample, int64_t epoch, Destination to) {
    RETURN_IF_ERROR(images_.Read(sample, file_));
    const uint64_t key = AugmentationKey(options_.seed, epoch, sample);
    absl::StatusOr<image::Box> erased = image::Box();
    if (to.values != nullptr) {
      if (absl::Status status = preparer_.Prepare(file_, key, to.values); !status.ok()) erased = status;
    } else {
      if (to.pixels == nullptr) unwanted_.resize(options_.recipe.size.pixels() * kChannels);
      erased = preparer_.Prepare(file_, key, to.pixels != nullptr ? to.pixels : unwanted_.data());
    }
    if (!erased.ok()) return Annotate(images_.Name(sample), erased.status());
    return erased;
  }

  // Batch norm sees every row, so the row of an unreadable image gets another of the set, drawn at random.
  absl::StatusOr<image::Box> PrepareStandIn(int64_t sample, int64_t epoch, Destination to) {
    constexpr int kTries = 8;
    const bool wanted = to.pixels != nullptr || to.values != nullptr;
    uint64_t draw = AugmentationKey(options_.seed, epoch, sample);
    for (int tries = 0; wanted && tries < kTries; ++tries) {
      draw = AugmentationKey(draw, epoch, sample);
      absl::StatusOr<image::Box> erased = Prepare(static_cast<int64_t>(draw % images_.size()), epoch, to);
      if (!IsUnreadable(erased.status())) return erased;
    }
    FillWithMean(options_.recipe, to);
    return image::Box();
  }

  absl::Status PrepareMask(int64_t sample, int64_t epoch, std::span<int64_t> labels) {
    RETURN_IF_ERROR(images_.Read(sample, file_));
    const absl::StatusOr<image::Size> size = preparer_.SizeOf(file_);
    RETURN_IF_ERROR(Annotate(images_.Name(sample), size.status()));
    RETURN_IF_ERROR(images_.masks()->Read(sample, file_));
    const auto prepare = [&] {
      RETURN_IF_ERROR(image::PrepareMask(
          options_.recipe, file_, *size, AugmentationKey(options_.seed, epoch, sample),
          {kIgnoredTarget, options_.masks.classes == 2 && options_.masks.ignore != image::kWhite}, labels));
      const int64_t classes = options_.masks.classes.value_or(std::numeric_limits<int64_t>::max());
      const auto wrong = std::ranges::find_if(
          labels, [&](int64_t label) { return label >= classes && label != options_.masks.ignore; });
      if (wrong == labels.end()) return absl::OkStatus();
      return Invalid("a pixel has the label ", *wrong, ", but the model's go from 0 to ", classes - 1,
                     "; if it marks pixels to leave out, give the loss ignore: ", *wrong);
    };
    return Annotate(images_.masks()->Name(sample), prepare());
  }

 private:
  const ImageSet& images_;
  const Options& options_;
  image::Preparer preparer_;
  std::string file_;
  std::vector<uint8_t> unwanted_;  // For when it matters only whether an image can be read.
};

PhotoLoader::PhotoLoader(const ImageSet& images, const Options& options)
    : images_(images), options_(options), workers_(options.threads) {
  for (std::unique_ptr<Worker>& worker : workers_) worker = std::make_unique<Worker>(images_, options_);
}

PhotoLoader::~PhotoLoader() = default;

absl::StatusOr<std::unique_ptr<PhotoLoader>> PhotoLoader::Start(const ImageSet& images,
                                                                const Options& options) {
  std::unique_ptr<PhotoLoader> loader(new PhotoLoader(images, options));
  ASSIGN_OR_RETURN(loader->team_, ThreadTeam::Start(options.threads));
  return loader;
}

absl::Status PhotoLoader::Read(std::span<const int64_t> samples, int64_t epoch, const Tensors& rows) {
  const auto wanted = rows.find(kTarget);
  if (wanted != rows.end() && wanted->second.dtype() != DType::kI64) {
    Tensors whole = rows;
    whole[kTarget] = Tensor(DType::kI64, wanted->second.shape());
    RETURN_IF_ERROR(Read(samples, epoch, whole));
    std::memcpy(wanted->second.data(), whole[kTarget].Cast(wanted->second.dtype()).data(),
                wanted->second.bytes());
    return absl::OkStatus();
  }
  auto* targets = ElementsOf<int64_t>(rows, kTarget);
  if (targets != nullptr && images_.masks() != nullptr) {
    const std::span<int64_t> masks = wanted->second.values<int64_t>();
    const int64_t area = options_.recipe.size.pixels();
    RETURN_IF_ERROR(team_->Run(std::ssize(samples), [&](int member, int64_t row) {
      return workers_[member]->PrepareMask(samples[row], epoch, masks.subspan(row * area, area));
    }));
    targets = nullptr;
  }
  if (targets != nullptr) {
    for (size_t row = 0; row < samples.size(); ++row) targets[row] = images_.Label(samples[row]);
  }
  if (!rows.contains(kInput) && (targets == nullptr || !options_.skip_unreadable)) return absl::OkStatus();

  auto* const pixels = ElementsOf<uint8_t>(rows, kInput);
  auto* const values = ElementsOf<float>(rows, kInput);
  return team_->Run(std::ssize(samples), [&](int member, int64_t row) {
    const int64_t offset = row * options_.recipe.size.pixels() * kChannels;
    const Destination to{pixels == nullptr ? nullptr : pixels + offset,
                         values == nullptr ? nullptr : values + offset};
    absl::StatusOr<image::Box> erased = workers_[member]->Prepare(samples[row], epoch, to);
    if (options_.skip_unreadable && IsUnreadable(erased.status())) {
      if (targets != nullptr) targets[row] = kIgnoredTarget;
      erased = workers_[member]->PrepareStandIn(samples[row], epoch, to);
    }
    WriteEdges(erased.value_or(image::Box()), row, rows);
    return erased.status();
  });
}

absl::Status PhotoLoader::Check(int64_t sample, int64_t epoch) const {
  return Worker(images_, options_).Prepare(sample, epoch, {}).status();
}

}  // namespace sluice

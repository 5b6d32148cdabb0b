#include "job/data/image/recipe.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "core/base/status.h"
#include "job/data/image/transforms/crops.h"
#include "job/data/image/transforms/noise.h"
#include "job/data/image/transforms/rand_augment.h"
#include "job/data/image/transforms/resize.h"
#include "kernels/cpu/runtime/isa.h"

namespace sluice::image {
namespace {

static_assert(kOverread <= Decoded::kSlack);

constexpr float kNoiseOffset = -kNoiseZero * kNoiseStep;
constexpr Normalisation kOfNoise = {{kNoiseStep, kNoiseStep, kNoiseStep},
                                    {kNoiseOffset, kNoiseOffset, kNoiseOffset}};

Normalisation NormalisationOf(const Recipe& recipe) {
  Normalisation result{};
  for (int c = 0; c < kChannels; ++c) {
    result.scale[c] = 1 / (255 * recipe.std[c]);
    result.offset[c] = -recipe.mean[c] / recipe.std[c];
  }
  return result;
}

Colour MeanColour(const Recipe& recipe) {
  Colour colour;
  for (int c = 0; c < kChannels; ++c) {
    colour[c] = static_cast<uint8_t>(std::lrint(255 * std::clamp(recipe.mean[c], 0.0F, 1.0F)));
  }
  return colour;
}

View Within(const View& image, Box box) {
  return {image.row(box.top) + int64_t{box.left} * kChannels, {box.width, box.height}, image.stride};
}

}  // namespace

class Preparer::Impl {
 public:
  explicit Impl(const Recipe& recipe)
      : recipe_(recipe),
        usable_(cpu::ChooseVectorCode().status()),
        loops_(ChosenPixelLoops()),
        decoder_(recipe.decoding),
        resizer_(loops_, recipe.filter),
        augmenter_(loops_, recipe.filter, MeanColour(recipe)) {}

  absl::StatusOr<Box> Prepare(std::string_view file, uint64_t key, uint8_t* pixels) {
    RETURN_IF_ERROR(usable_);
    ASSIGN_OR_RETURN(const Size size, decoder_.Open(file));
    const View output{pixels, recipe_.size, int64_t{recipe_.size.width} * kChannels};
    Random random(key);
    switch (recipe_.kind) {
      case Recipe::Kind::kCentreCrop:
        RETURN_IF_ERROR(CropCentre(size, {}, output));
        break;
      case Recipe::Kind::kPadFlip:
        RETURN_IF_ERROR(CropCentre(size, DrawShift(key, recipe_.padding), output));
        break;
      case Recipe::Kind::kCropFlip:
        RETURN_IF_ERROR(CropAtRandom(size, random, output));
        break;
      case Recipe::Kind::kSwin:
        RETURN_IF_ERROR(CropAtRandom(size, random, output));
        return AugmentAndErase(random, output);
    }
    return Box{};
  }

  absl::Status Prepare(std::string_view file, uint64_t key, float* values) {
    uint8_t* pixels = pixels_.Get(recipe_.size.pixels() * kChannels);
    ASSIGN_OR_RETURN(const Box erased, Prepare(file, key, pixels));
    loops_.normalise(pixels, NormalisationOf(recipe_), recipe_.size.pixels(), values);
    for (int64_t y = erased.top; y < erased.top + erased.height; ++y) {
      const int64_t at = (y * recipe_.size.width + erased.left) * kChannels;
      loops_.normalise(pixels + at, kOfNoise, erased.width, values + at);
    }
    return absl::OkStatus();
  }

  absl::StatusOr<Size> SizeOf(std::string_view file) { return decoder_.Open(file); }

 private:
  absl::Status CropCentre(Size size, Shift shift, const View& output) {
    const CentreCrop crop = PlaceCentreCrop(size, recipe_.resize, output.size, shift);
    const Size covered{crop.covered.width, crop.covered.height};
    if (covered != output.size) std::memset(output.data, 0, output.size.pixels() * kChannels);
    // A damaged file is refused even if it is shifted out of sight.
    if (covered.pixels() == 0) return decoder_.Decode({0, 0, 1, 1}).status();
    ASSIGN_OR_RETURN(const Decoded decoded, decoder_.Decode(resizer_.Plan(crop.across, crop.down)));
    const Box part{static_cast<int>(decoded.left), static_cast<int>(decoded.top)};
    resizer_.Run(Within(decoded.pixels, part).data, decoded.pixels.stride, Within(output, crop.covered));
    return absl::OkStatus();
  }

  absl::Status CropAtRandom(Size size, Random& random, const View& output) {
    const auto [crop, flip] = DrawFlippedCrop(size, random);
    ASSIGN_OR_RETURN(const Decoded decoded, decoder_.Decode(crop, MaxReduction(crop, output.size)));
    const Size available = decoded.pixels.size;
    const Box part =
        resizer_.Plan(CropSampling(decoded.left, decoded.width, available.width, output.size.width, flip),
                      CropSampling(decoded.top, decoded.height, available.height, output.size.height, false));
    resizer_.Run(Within(decoded.pixels, part).data, decoded.pixels.stride, output);
    return absl::OkStatus();
  }

  Box AugmentAndErase(Random& random, const View& image) {
    for (int draw = 0; draw < kAugmentationDraws; ++draw) {
      if (const auto augmentation = DrawAugmentation(random)) augmenter_.Apply(*augmentation, image);
    }
    const Box erased = DrawErasure(image.size, random);
    FillWithNoise(Within(image, erased), random);
    return erased;
  }

  Recipe recipe_;
  absl::Status usable_;  // Not if SLUICE_CPU_ISA is misspelt.
  const PixelLoops& loops_;
  Decoder decoder_;
  Resizer resizer_;
  Augmenter augmenter_;
  Scratch<uint8_t> pixels_;
};

Preparer::Preparer(const Recipe& recipe) : impl_(std::make_unique<Impl>(recipe)) {}

Preparer::~Preparer() = default;

absl::StatusOr<Box> Preparer::Prepare(std::string_view file, uint64_t key, uint8_t* pixels) {
  return impl_->Prepare(file, key, pixels);
}

absl::StatusOr<Size> Preparer::SizeOf(std::string_view file) { return impl_->SizeOf(file); }

absl::Status Preparer::Prepare(std::string_view file, uint64_t key, float* values) {
  return impl_->Prepare(file, key, values);
}

}  // namespace sluice::image

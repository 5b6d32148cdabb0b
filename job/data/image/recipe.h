// From an image's file to a model's input.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <string_view>

#include "absl/status/statusor.h"
#include "job/data/image/decoder.h"
#include "job/data/image/image.h"

namespace sluice::image {

enum class Filter : uint8_t { kBilinear, kBicubic };

struct Recipe {
  enum class Kind : uint8_t {
    kCentreCrop,  // The shorter side becomes `resize`, and the middle is kept. Nothing is random.
    kCropFlip,    // A random resized crop, and a flip.
    kPadFlip,     // The centre crop, shifted by up to `padding` over black, and a flip.
    kSwin,        // kCropFlip, RandAugment (rand-m9-mstd0.5-inc1), and random erasing of one in four.
  };

  Kind kind = Kind::kCentreCrop;
  Size size{224, 224};
  int resize = 256;
  int padding = 0;
  Filter filter = Filter::kBilinear;
  // Of values from 0 to 1. RandAugment fills with the mean.
  std::array<float, kChannels> mean{0.485F, 0.456F, 0.406F};
  std::array<float, kChannels> std{0.229F, 0.224F, 0.225F};
  DecodeOptions decoding;
};

// Erasing leaves 8-bit codes in place of pixels: code c stands for the noise (c - kNoiseZero) * kNoiseStep,
// which is not normalised again. So a whole batch can travel to a GPU as bytes.
inline constexpr float kNoiseZero = 127.5F;
inline constexpr float kNoiseStep = 1.0F / 32;

// For one thread. It keeps its memory from one image to the next.
class Preparer {
 public:
  explicit Preparer(const Recipe& recipe);
  Preparer(const Preparer&) = delete;
  Preparer& operator=(const Preparer&) = delete;
  ~Preparer();

  // Writes exactly the bytes of [height,width,3]. Every random choice follows from `key` alone. Returns
  // the box that was erased, which is mostly empty.
  absl::StatusOr<Box> Prepare(std::string_view file, uint64_t key, uint8_t* pixels);
  // The same, but normalised: (pixel / 255 - mean) / std, and the noise in the erased box.
  absl::Status Prepare(std::string_view file, uint64_t key, float* values);

  // From its header alone.
  absl::StatusOr<Size> SizeOf(std::string_view file);

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

// The choices of kPadFlip, for images that come from elsewhere: output (x, y) is input
// ((flip ? width - 1 - x : x) + dx, y + dy), or 0 outside the input.
struct Shift {
  int dx = 0;
  int dy = 0;
  bool flip = false;
};
Shift DrawShift(uint64_t key, int padding);

}  // namespace sluice::image

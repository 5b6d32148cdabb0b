#include "job/data/image/transforms/crops.h"

#include <algorithm>
#include <cmath>
#include <optional>

namespace sluice::image {
namespace {

constexpr double kCropAspect = 4.0 / 3;

// Halves go to the even side, as in Python.
int64_t Round(double value) { return std::llrint(value); }

struct BoxRule {
  double least_area;  // As shares of the image.
  double most_area;
  double most_aspect;  // Either way round.
  int spare;           // Each side is at least so much shorter than the image's.
};

std::optional<Box> DrawBox(const BoxRule& rule, Size image, Random& random) {
  constexpr int kAttempts = 10;
  const double log_aspect = std::log(rule.most_aspect);
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    const double area = random.Uniform(rule.least_area, rule.most_area) * static_cast<double>(image.pixels());
    const double aspect = std::exp(random.Uniform(-log_aspect, log_aspect));
    const auto width = static_cast<int>(Round(std::sqrt(area * aspect)));
    const auto height = static_cast<int>(Round(std::sqrt(area / aspect)));
    if (width < 1 || height < 1 || width > image.width - rule.spare || height > image.height - rule.spare) {
      continue;
    }
    const int left = random.Below(image.width - width + 1);
    return Box{left, random.Below(image.height - height + 1), width, height};
  }
  return std::nullopt;
}

// One axis of the centre crop. Sets `start` to the first output pixel that the image covers.
Sampling PlaceAxis(int source, int64_t resized, int output, int shift, bool flip, int& start) {
  const int64_t margin =
      resized < output ? -((output - resized) / 2) : Round(static_cast<double>(resized - output) / 2);
  // The covered pixels of the crop, and then of the shifted crop.
  const auto shifted = [&](int64_t in_resized) {
    return static_cast<int>(
        std::clamp<int64_t>(std::clamp<int64_t>(in_resized - margin, 0, output) - shift, 0, output));
  };
  const int begin = shifted(0);
  const int end = shifted(resized);
  start = flip ? output - end : begin;
  return {.scale = source / static_cast<double>(resized),
          .first = margin + shift + begin,
          .count = end - begin,
          .end = source,
          .reversed = flip};
}

}  // namespace

Box DrawCrop(Size image, Random& random) {
  if (const std::optional<Box> box = DrawBox({0.08, 1, kCropAspect, 0}, image, random)) return *box;
  // The largest box of an allowed aspect, in the middle.
  const auto width = static_cast<int>(std::min<int64_t>(image.width, Round(image.height * kCropAspect)));
  const auto height = static_cast<int>(std::min<int64_t>(image.height, Round(image.width * kCropAspect)));
  return {(image.width - width) / 2, (image.height - height) / 2, width, height};
}

FlippedCrop DrawFlippedCrop(Size image, Random& random) {
  const Box crop = DrawCrop(image, random);
  return {crop, random.Chance(0.5)};
}

Sampling CropSampling(double start, double length, int available, int output, bool flip) {
  return {.origin = start,
          .scale = length / output,
          .count = output,
          .begin = static_cast<int>(start),
          .end = std::min(static_cast<int>(std::ceil(start + length)), available),
          .reversed = flip};
}

Box DrawErasure(Size image, Random& random) {
  if (!random.Chance(0.25)) return {};
  return DrawBox({0.02, 1.0 / 3, 1 / 0.3, 1}, image, random).value_or(Box{});
}

int MaxReduction(Box crop, Size output) {
  return std::max(1, std::min(crop.width / output.width, crop.height / output.height) / 2);
}

CentreCrop PlaceCentreCrop(Size image, int shorter_side, Size output, Shift shift) {
  const auto resized = [&](int64_t side) {
    return side * shorter_side / std::min(image.width, image.height);
  };
  CentreCrop crop;
  crop.across =
      PlaceAxis(image.width, resized(image.width), output.width, shift.dx, shift.flip, crop.covered.left);
  crop.down =
      PlaceAxis(image.height, resized(image.height), output.height, shift.dy, false, crop.covered.top);
  crop.covered.width = crop.across.count;
  crop.covered.height = crop.down.count;
  return crop;
}

Shift DrawShift(uint64_t key, int padding) {
  Random random(key);
  const int dx = random.Below(2 * padding + 1) - padding;
  const int dy = random.Below(2 * padding + 1) - padding;
  return {dx, dy, random.Chance(0.5)};
}

}  // namespace sluice::image

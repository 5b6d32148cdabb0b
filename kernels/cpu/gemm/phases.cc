#include "kernels/cpu/gemm/phases.h"

#include "core/backend/tensor_type.h"

#include <algorithm>
#include <numeric>

namespace sluice::cpu {
namespace {

// One axis of a product. Point p writes the pixel first_pixel + p * pixel_step, and tap t multiplies by the
// weights' tap first_weight + t * weight_step.
struct PhaseAxis {
  PatchAxis patches;
  int64_t first_pixel = 0;
  int64_t pixel_step = 1;
  int64_t first_weight = 0;
  int64_t weight_step = 1;
};

std::vector<PhaseAxis> GradientPhases(const PatchAxis& forward) {
  const int64_t common = std::gcd(forward.step, forward.tap_step);
  std::vector<PhaseAxis> phases;
  for (int64_t pixel = 0; pixel < std::min(forward.step, forward.pixels); ++pixel) {
    PhaseAxis phase{.patches = {.pixels = forward.points,
                                .points = CeilDiv(forward.pixels - pixel, forward.step),
                                .taps = 0,
                                .tap_step = forward.tap_step / common},
                    .first_pixel = pixel,
                    .pixel_step = forward.step,
                    .weight_step = -forward.step / common};
    for (int64_t tap = 0; tap < forward.taps; ++tap) {
      const int64_t distance = pixel - forward.origin - tap * forward.tap_step;
      if (distance % forward.step != 0) continue;
      ++phase.patches.taps;
      phase.patches.origin = distance / forward.step;
      phase.first_weight = tap;
    }
    phases.push_back(phase);
  }
  return phases;
}

}  // namespace

std::vector<ConvPhase> PhasesOf(const ConvShape& shape, bool gradient, int64_t channels) {
  const auto along = [&](const PatchAxis& axis) {
    return gradient ? GradientPhases(axis) : std::vector{PhaseAxis{axis}};
  };
  const auto results = [&](const PatchAxis& forward, const PhaseAxis& axis) {
    return ConvPhase::Results{gradient ? forward.pixels : forward.points, axis.first_pixel, axis.pixel_step};
  };
  std::vector<ConvPhase> phases;
  for (const PhaseAxis& y : along(shape.input.y)) {
    for (const PhaseAxis& x : along(shape.input.x)) {
      ConvPhase phase{
          {y.patches, x.patches, channels}, {}, results(shape.input.y, y), results(shape.input.x, x)};
      for (int64_t row = 0; row < y.patches.taps; ++row) {
        for (int64_t column = 0; column < x.patches.taps; ++column) {
          const int64_t down = row * y.patches.tap_step;
          const int64_t across = column * x.patches.tap_step;
          phase.taps.push_back({down, across, (down * x.patches.pixels + across) * channels,
                                (y.first_weight + row * y.weight_step) * shape.input.x.taps + x.first_weight +
                                    column * x.weight_step});
        }
      }
      phases.push_back(std::move(phase));
    }
  }
  return phases;
}

}  // namespace sluice::cpu

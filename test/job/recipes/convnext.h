// timm's recipe for ConvNeXt, with the public trainer.
#pragma once

#include "test/job/recipes/recipe.h"

namespace sluice::test {

inline constexpr int64_t kConvNextSteps = 4;
inline constexpr int64_t kConvNextBatch = 8;
inline constexpr double kMixup = 0.8;
inline constexpr double kCutmix = 1;

inline Value DropPathOf(const Scope& scope, int stage, Value x) {
  return nn::DropPath(scope / "stages" / stage / "drop", x, 0.2 * stage);
}

// In a Recipe's folder, into "out".
void TrainConvNext(int ranks, const Parallel& layout, int64_t steps = kConvNextSteps, bool resume = false,
                   DeviceKind device = DeviceKind::kCpu);

}  // namespace sluice::test

// cuDNN's grid sampler.
#pragma once

#include "kernels/cuda/runtime/launch.h"

namespace sluice::cuda {

// `own`, unless cuDNN has a sampler for this case that gives its values and is faster.
absl::StatusOr<Launcher> FasterSampler(const Preparation& preparation, const Launcher& own);

}  // namespace sluice::cuda

// cuDNN's fused attention.
#pragma once

#include "kernels/cuda/runtime/launch.h"

namespace sluice::cuda {

// For attention or its gradient. An empty launcher where cuDNN does not serve.
absl::StatusOr<Launcher> PrepareFusedAttention(const Preparation& preparation);

}  // namespace sluice::cuda

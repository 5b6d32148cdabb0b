// Loads generated source.
#pragma once

#include <string>

#include "kernels/cuda/runtime/launch.h"

namespace sluice::cuda {

// Its function named kElementwiseName, compiled once in a process and loaded on the present GPU.
absl::StatusOr<cudaKernel_t> LoadedKernel(const std::string& source, int architecture);

}  // namespace sluice::cuda

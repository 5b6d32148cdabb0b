// A matrix product that is added to what its result holds.
#pragma once

#include "kernels/cuda/runtime/launch.h"

namespace sluice::cuda {

// It has no epilogue and no empty operand.
absl::StatusOr<Launcher> PrepareAddingMatMul(const Preparation& preparation);

}  // namespace sluice::cuda

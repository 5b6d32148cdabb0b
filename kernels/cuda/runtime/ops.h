// Prepares each op of the table.
#pragma once

#include "kernels/cuda/op_table.h"
#include "kernels/cuda/runtime/launch.h"

namespace sluice::cuda {

#define SLUICE_DECLARE(op, workspace) absl::StatusOr<Launcher> Prepare##op(const Preparation& preparation);
SLUICE_CUDA_OPS(SLUICE_DECLARE)
#undef SLUICE_DECLARE

// For a part of another kernel: adds up floats of one shape in f32. One term is a change of type or layout.
absl::StatusOr<Launcher> PrepareSum(const Preparation& preparation, const std::vector<TensorType>& terms,
                                    const TensorType& sum);

}  // namespace sluice::cuda

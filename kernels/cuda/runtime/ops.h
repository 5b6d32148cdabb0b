// How an op's file offers its kernel, and the kernels that others build on.
#pragma once

#include "core/ops/ops.h"
#include "kernels/cuda/runtime/launch.h"

namespace sluice::cuda {

// Defining one is what gives an op its kernel. If that needs a workspace, or the op has a decomposition too,
// target.cc must say so, since planning has no plug-in.
struct KernelEntry {
  KernelEntry(const OpDef& op, Preparer prepare);
  // Null if it has none.
  static Preparer Find(const OpDef& op);
};

absl::StatusOr<Launcher> PrepareElementwise(const Preparation& preparation);
absl::StatusOr<Launcher> PrepareMatMul(const Preparation& preparation);
// Adds up floats of one shape in f32. One term is a change of type or layout.
absl::StatusOr<Launcher> PrepareSum(const Preparation& preparation, const std::vector<TensorType>& terms,
                                    const TensorType& sum);

}  // namespace sluice::cuda

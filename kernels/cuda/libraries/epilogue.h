// A product's epilogue, as core/ops/ops.h describes it.
#pragma once

#include "core/ops/ops.h"
#include "kernels/cuda/runtime/tuning.h"

namespace sluice::cuda {

struct Epilogue : ops::Epilogue {
  static constexpr size_t kBias = 2;  // Among the inputs.
  static constexpr size_t kResidual = 3;

  explicit Epilogue(const KernelSpec& spec);
  bool empty() const { return !bias && !relu && !gelu; }

  bool bias;
  bool residual;
};

// The product alone, with one output.
KernelSpec PlainProduct(KernelSpec spec);

// The product alone, by `prepare`, and then one elementwise kernel over its result.
Preparing Unfused(const Preparation& preparation, Preparer prepare);

// The fastest of the library's kernels that have the epilogue, if `fused` finds any, and of `unfused`.
absl::StatusOr<Launcher> FusedOrNot(const Preparation& preparation, std::string_view library,
                                    absl::FunctionRef<absl::StatusOr<std::vector<Candidate>>()> fused,
                                    Preparing unfused);

}  // namespace sluice::cuda

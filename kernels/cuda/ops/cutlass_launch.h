// CUTLASS's grouped product, with the engine's errors.
#pragma once

#include "kernels/cuda/cutlass/grouped_gemm.h"
#include "kernels/cuda/runtime/launch.h"

namespace sluice::cuda {

using ProblemsLauncher = std::function<absl::Status(const Problems&, CudaStream&)>;

inline absl::StatusOr<ProblemsLauncher> PrepareCutlass(const GroupedGemm& gemm) {
  const int blocks = gemm.Load();
  if (blocks == 0) return Failed("CUTLASS's grouped product does not load on this GPU");
  return [=](const Problems& problems, CudaStream& stream) {
    return Check(static_cast<cudaError_t>(gemm.Launch(problems, blocks, stream.get())),
                 "CUTLASS's grouped product");
  };
}

}  // namespace sluice::cuda

// Not built.
#include "kernels/cuda/ops.h"
namespace sluice::cuda {
absl::StatusOr<Launcher> PrepareRowNorm(const Preparation&) { return absl::UnimplementedError("not built"); }
absl::StatusOr<Launcher> PrepareRowNormGrad(const Preparation&) {
  return absl::UnimplementedError("not built");
}
}  // namespace sluice::cuda

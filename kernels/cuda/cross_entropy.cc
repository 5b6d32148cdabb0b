// Not built.
#include "kernels/cuda/ops.h"
namespace sluice::cuda {
absl::StatusOr<Launcher> PrepareClassSums(const Preparation&) {
  return absl::UnimplementedError("not built");
}
absl::StatusOr<Launcher> PrepareClassSumsGrad(const Preparation&) {
  return absl::UnimplementedError("not built");
}
}  // namespace sluice::cuda

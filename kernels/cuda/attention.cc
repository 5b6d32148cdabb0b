// Not built.
#include "kernels/cuda/ops.h"
namespace sluice::cuda {
absl::StatusOr<Launcher> PrepareAttention(const Preparation&) {
  return absl::UnimplementedError("not built");
}
absl::StatusOr<Launcher> PrepareAttentionGrad(const Preparation&) {
  return absl::UnimplementedError("not built");
}
}  // namespace sluice::cuda

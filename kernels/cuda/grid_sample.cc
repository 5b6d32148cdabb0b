#include "kernels/cuda/ops.h"

namespace sluice::cuda {

absl::StatusOr<Launcher> PrepareGridSample(const Preparation&) { return absl::InternalError("not built"); }
absl::StatusOr<Launcher> PrepareGridSampleGrad(const Preparation&) {
  return absl::InternalError("not built");
}

}  // namespace sluice::cuda

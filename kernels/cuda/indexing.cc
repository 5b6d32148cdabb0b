#include "kernels/cuda/ops.h"

namespace sluice::cuda {

absl::StatusOr<Launcher> PrepareConcat(const Preparation&) { return absl::InternalError("not built"); }
absl::StatusOr<Launcher> PrepareGather(const Preparation&) { return absl::InternalError("not built"); }
absl::StatusOr<Launcher> PrepareScatter(const Preparation&) { return absl::InternalError("not built"); }
absl::StatusOr<Launcher> PrepareCumSum(const Preparation&) { return absl::InternalError("not built"); }

}  // namespace sluice::cuda

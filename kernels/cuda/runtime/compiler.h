// Compiles generated kernels with NVRTC.
#pragma once

#include <string>

#include "absl/status/statusor.h"

namespace sluice::cuda {

// Machine code for an architecture such as 90, from the disk cache if that has it. It needs no GPU.
absl::StatusOr<std::string> CubinOf(const std::string& source, int architecture);

}  // namespace sluice::cuda

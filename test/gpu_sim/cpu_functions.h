// The kernels that the simulated GPU can launch, each compiled for the CPU from its real source.
#pragma once

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "test/gpu_sim/function.h"

namespace sluice::gpu_sim {

// One of those in kernels/cuda/device/kernels.cu, by the address that the back end launches.
std::optional<Function> FindOwnFunction(const void* entry);

// Runs the host's compiler, with the sanitizers that this program has.
absl::StatusOr<Function> CompileFunction(const std::string& source, const std::string& name);

}  // namespace sluice::gpu_sim

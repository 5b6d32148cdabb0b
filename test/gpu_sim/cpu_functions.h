// The kernels that the simulated GPU can launch, each compiled for the CPU from its real source.
#pragma once

#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "test/gpu_sim/function.h"

namespace sluice::gpu_sim {

struct OwnFunction {
  std::string name;
  Function function;
};
// Those of kernels/cuda/device/kernels.cu, by the address that the back end launches.
const std::map<const void*, OwnFunction>& OwnFunctions();

// Runs the host's compiler, with the sanitizers that this program has.
absl::StatusOr<Function> CompileFunction(const std::string& source, const std::string& name);

}  // namespace sluice::gpu_sim

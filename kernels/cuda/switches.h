// SLUICE_CUDA_DISABLE, which turns optimisations off, to measure one or to rule it out as a fault's cause.
#pragma once

#include <cstdint>
#include <string>

#include "absl/status/status.h"

namespace sluice::cuda {

enum class Optimization : uint8_t {
  kGraphs,
  kCollectiveGraphs,
  kTuning,
  kEpilogues,
  kChains,
  kFusedAttention,
  kWideAccess,
  kKernelCache
};

// All three read the environment at each call.
bool Enabled(Optimization optimization);
// Refuses a name that is none of the above.
absl::Status CheckSwitches();
// The same for any two settings that mean the same: "SLUICE_CUDA_DISABLE=graphs,tuning".
std::string DescribeSwitches();

}  // namespace sluice::cuda

// Chooses among the copies of the vector code.
#pragma once

#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "core/backend/device.h"
#include "kernels/cpu/vector/loops.h"

namespace sluice::cpu {

// Those that this CPU can run, narrowest first.
std::vector<const VectorCode*> SupportedVectorCode();
// The widest of those that SLUICE_CPU_ISA allows.
absl::StatusOr<const VectorCode*> ChooseVectorCode();

// CreateCpuDevice, with the choice made by the caller.
std::unique_ptr<Device> CreateDeviceWith(const VectorCode& code, int threads, int local_ranks,
                                         bool same_bits = false);

}  // namespace sluice::cpu

// The CPU back end.
#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "core/backend/device.h"
#include "core/backend/target.h"

namespace sluice {

// For planning without a device. A device of as many threads has an equal Target. With `same_bits`, no result
// depends on their number.
std::unique_ptr<Target> CreateCpuTarget(int threads, bool same_bits = false);

// A device whose kernels use `threads` threads. It reports one share in `local_ranks` of the host's
// memory as available. A process may hold several.
//
// Vector code is the widest that the CPU has, or at most SLUICE_CPU_ISA: baseline, avx2 or avx512.
absl::StatusOr<std::unique_ptr<Device>> CreateCpuDevice(int threads, int local_ranks);

// The cores that this process may use, by its affinity and its control group's quota. At least 1.
int AvailableCores();

}  // namespace sluice

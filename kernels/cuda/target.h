// What the compiler knows of a GPU. Planning needs neither the device nor the toolkit.
#pragma once

#include <cstdint>
#include <memory>

#include "core/backend/target.h"

namespace sluice {

std::unique_ptr<Target> CreateCudaTarget();

namespace cuda {

// The warps among which our kernel for few queries shares out one query's keys, or 0 if it does not take this
// unstacked attention.
int64_t FewQueriesSplits(const KernelSpec& spec);

}  // namespace cuda
}  // namespace sluice

// What the compiler knows of a GPU. Planning needs neither the device nor the toolkit.
#pragma once

#include <cstdint>
#include <memory>
#include <string_view>

#include "core/backend/target.h"

namespace sluice {

std::unique_ptr<Target> CreateCudaTarget();

namespace cuda {

// Why no GPU's cuDNN is asked to run this attention or its gradient. If empty, it has the workspace for it.
std::string_view ObjectionToFusing(const KernelSpec& spec);
// The warps among which our kernel for few queries shares out one query's keys, or 0 if it does not take this
// unstacked attention.
int64_t FewQueriesSplits(const KernelSpec& spec);

}  // namespace cuda
}  // namespace sluice

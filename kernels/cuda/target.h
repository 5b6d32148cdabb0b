// What the compiler knows of a GPU. Planning needs neither the device nor the toolkit.
#pragma once

#include <memory>
#include <string_view>

#include "core/backend/target.h"

namespace sluice {

std::unique_ptr<Target> CreateCudaTarget();

namespace cuda {

// Why no GPU's cuDNN is asked to run this attention or its gradient. If empty, it has the workspace for it.
std::string_view ObjectionToFusing(const KernelSpec& spec);

}  // namespace cuda
}  // namespace sluice

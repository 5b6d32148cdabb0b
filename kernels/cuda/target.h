// What the compiler knows of a GPU. Planning needs neither the device nor the toolkit.
#pragma once

#include <memory>

#include "core/target.h"

namespace sluice {

std::unique_ptr<Target> CreateCudaTarget();

namespace cuda {

// Whether cuDNN is asked to run this attention or its gradient, and has the workspace for it.
bool MayFuseAttention(const KernelSpec& spec);

}  // namespace cuda
}  // namespace sluice

// What the compiler knows of a GPU. Planning needs neither the device nor the toolkit.
#pragma once

#include <memory>

#include "core/target.h"

namespace sluice {

std::unique_ptr<Target> CreateCudaTarget();

}  // namespace sluice

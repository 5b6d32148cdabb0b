#pragma once

#include <memory>

#include "core/backend/device.h"

namespace sluice {

// `ordinal` counts the visible GPUs. The calling thread is left attached.
absl::StatusOr<std::unique_ptr<Device>> CreateCudaDevice(int ordinal);

}  // namespace sluice

// Which products miss the tensor cores, as far as a plan can tell.
#pragma once

#include <string_view>

#include "core/backend/kernel_spec.h"

namespace sluice::cuda {

// As Target::WithoutTensorCores.
std::string_view WithoutTensorCores(const KernelSpec& spec);

}  // namespace sluice::cuda

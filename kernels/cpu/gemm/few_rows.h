// Matrix products of so few rows that their time is that of reading the weights.
#pragma once

#include <memory>

#include "kernels/cpu/runtime/kernel.h"

namespace sluice::cpu {

// Whether a product is one of those. Its weights then need no packed copy.
bool HasFewRows(const KernelSpec& spec);

// The weights may have any float type, and all else is f32.
std::unique_ptr<CpuKernel> MakeFewRowsProduct(const KernelSpec& spec, const Context& context);

}  // namespace sluice::cpu

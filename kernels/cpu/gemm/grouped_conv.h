// Depthwise convolutions, and those whose groups are whole vectors of channels.
#pragma once

#include "kernels/cpu/gemm/conv_shape.h"
#include "kernels/cpu/runtime/kernel.h"

namespace sluice::cpu {

// Null for other groups.
std::unique_ptr<CpuKernel> MakeGroupedConv(const ConvShape& shape, ConvPass pass, bool relu,
                                           const Context& context);

}  // namespace sluice::cpu

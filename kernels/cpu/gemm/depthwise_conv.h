// The forward pass of a convolution with one filter for each channel. HWIO weights suit it as they lie.
#pragma once

#include <memory>

#include "kernels/cpu/gemm/conv_shape.h"
#include "kernels/cpu/runtime/kernel.h"

namespace sluice::cpu {

std::unique_ptr<CpuKernel> MakeDepthwiseConv(const ConvShape& shape, bool relu, const Context& context);

}  // namespace sluice::cpu

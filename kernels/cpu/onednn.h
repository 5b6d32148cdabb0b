// Convolution through oneDNN.
#pragma once

#include <memory>

#include "kernels/cpu/conv_shape.h"
#include "kernels/cpu/kernel.h"

namespace sluice::cpu {

std::unique_ptr<CpuKernel> MakeOneDnnConv(const ConvShape& shape, ConvPass pass, const Context& context);

}  // namespace sluice::cpu

// Products through oneDNN. For 16-bit floats a maker gives null unless oneDNN has a fast kernel.
#pragma once

#include <memory>

#include "kernels/cpu/gemm/conv_shape.h"
#include "kernels/cpu/runtime/kernel.h"

namespace sluice::cpu {

// Roughly how many times faster than in f32 this CPU's instructions multiply `dtype`; 1 if it has none.
int ProductSpeedup(DType dtype, const Context& context);

// `spec` gives the element types.
std::unique_ptr<CpuKernel> MakeOneDnnConv(const KernelSpec& spec, const ConvShape& shape, ConvPass pass,
                                          const Context& context);
// With `adds`, the product is added to what its result holds.
std::unique_ptr<CpuKernel> MakeOneDnnMatMul(const KernelSpec& spec, const Context& context,
                                            bool adds = false);

}  // namespace sluice::cpu

// Ungrouped convolution as matrix products over channels-last images and HWIO weights, both read where
// they lie. A matrix product is the case of one tap.
#pragma once

#include <memory>

#include "kernels/cpu/gemm/conv_shape.h"
#include "kernels/cpu/gemm/packing.h"

namespace sluice::cpu {

// Whether these kernels take the product in bf16, as `options` describes it. They treat two neighbours in the
// sum as one float, so that all else is as in f32.
bool MultipliesPairs(const ConvShape& shape, ConvPass pass, const ConvOptions& options,
                     const Context& context);

// The forward pass or the input's gradient.
std::unique_ptr<PackingKernel> MakeDirectConv(const ConvShape& shape, ConvPass pass,
                                              const ConvOptions& options, const Context& context);

std::unique_ptr<CpuKernel> MakeDirectWeightGradient(const ConvShape& shape, const ConvOptions& options,
                                                    const Context& context);

}  // namespace sluice::cpu

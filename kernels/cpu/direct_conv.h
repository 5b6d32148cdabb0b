// Ungrouped convolution as matrix products over channels-last images and HWIO weights, both read where
// they lie. A matrix product is the case of one tap.
#pragma once

#include <memory>

#include "kernels/cpu/conv_shape.h"
#include "kernels/cpu/packing.h"

namespace sluice::cpu {

// The forward pass or the input's gradient.
std::unique_ptr<PackingKernel> MakeDirectConv(const ConvShape& shape, ConvPass pass,
                                              const ConvOptions& options, const Context& context);

// With `transposed_dy`, dy is stored as [channels, pixels].
std::unique_ptr<CpuKernel> MakeDirectWeightGradient(const ConvShape& shape, bool transposed_dy,
                                                    const Context& context);

}  // namespace sluice::cpu

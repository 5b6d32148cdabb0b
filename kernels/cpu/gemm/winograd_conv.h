// 3x3 convolutions of stride 1 by Winograd's F(4x4, 3x3), which needs a quarter of the multiplications.
//
// Its rounding error is a few times that of a plain sum, and an infinity or NaN spoils its whole tile.
#pragma once

#include <memory>

#include "kernels/cpu/gemm/conv_shape.h"
#include "kernels/cpu/gemm/packing.h"

namespace sluice::cpu {

// Whether the method applies and should beat the direct one.
bool WinogradPays(const ConvShape& shape, bool packed, const Context& context);

// The forward pass or the input's gradient.
std::unique_ptr<PackingKernel> MakeWinogradConv(const ConvShape& shape, ConvPass pass,
                                                const ConvOptions& options, const Context& context);
std::unique_ptr<CpuKernel> MakeWinogradWeightGradient(const ConvShape& shape, const Context& context);

}  // namespace sluice::cpu

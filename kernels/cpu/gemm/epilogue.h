// The bias, residual and ReLU of a convolution or matrix product.
#pragma once

#include <memory>

#include "core/ops/ops.h"
#include "kernels/cpu/runtime/kernel.h"

namespace sluice::cpu {

inline bool HasRelu(const KernelSpec& spec) { return spec.attrs.As<ops::Epilogue>().relu; }

// A launch's epilogue for the result `offset` floats into the output, which is in channel `channel`.
inline Epilogue EpilogueAt(const KernelArgs& args, bool relu, int64_t channel, int64_t offset) {
  const float* bias = Input(args, 2);
  const float* residual = Input(args, 3);
  return {bias == nullptr ? nullptr : bias + channel, residual == nullptr ? nullptr : residual + offset,
          relu};
}

// Adds the spec's epilogue, if it has one, as a second pass to a kernel that knows of none. That may be null.
std::unique_ptr<CpuKernel> WithEpilogue(std::unique_ptr<CpuKernel> sums, const KernelSpec& spec,
                                        const Context& context);

}  // namespace sluice::cpu

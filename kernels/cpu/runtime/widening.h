// Lets a kernel that knows only f32 take f16 and bf16.
#pragma once

#include <algorithm>
#include <memory>
#include <optional>

#include "kernels/cpu/runtime/kernel.h"

namespace sluice::cpu {

// Widens the spec's 16-bit inputs into the workspace, runs what `make` gives for f32 there, and narrows the
// outputs. With no such operand it is just `make`. The kernel takes input number `kept` as it is.
std::unique_ptr<CpuKernel> Widening(KernelFactory* make, const KernelSpec& spec, const Context& context,
                                    std::optional<size_t> kept = std::nullopt);

// For kernels with loops for f32 and for bf16, but for no mixture of them.
template <KernelFactory* kMake>
std::unique_ptr<CpuKernel> WideningTheRest(const KernelSpec& spec, const Context& context) {
  const bool all_bf16 = std::ranges::all_of(spec.inputs, [&](const TensorType& type) {
    return type.dtype == DType::kBF16 || !IsFloat(type.dtype) || type.shape != spec.inputs[0].shape;
  });
  return all_bf16 ? kMake(spec, context) : Widening(kMake, spec, context);
}

}  // namespace sluice::cpu

// Lets a kernel that knows only f32 take f16 and bf16.
#pragma once

#include <memory>

#include "kernels/cpu/runtime/kernel.h"

namespace sluice::cpu {

// Widens the spec's 16-bit inputs into the workspace, runs what `make` gives for f32 there, and narrows the
// outputs. With no such operand it is just `make`.
std::unique_ptr<CpuKernel> Widening(KernelFactory* make, const KernelSpec& spec, const Context& context);

}  // namespace sluice::cpu

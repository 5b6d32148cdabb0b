// Many small products at once: the members of a grouped matmul, or a batch of matrices.
#pragma once

#include "kernels/cpu/runtime/kernel.h"

namespace sluice::cpu {

KernelFactory MakeGroupedMatMul;

}  // namespace sluice::cpu

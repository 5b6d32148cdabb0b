// A matrix product that is added to what its f32 result holds.
#pragma once

#include "kernels/cpu/runtime/kernel.h"

namespace sluice::cpu {

// The sum is over the rows of both operands, which are not empty. In conv.cc.
KernelFactory MakeAddingProduct;

}  // namespace sluice::cpu

// Prints a chain's formula as one kernel.
#pragma once

#include "kernels/cuda/chain_formula.h"
#include "kernels/cuda/ops/elementwise_source.h"

namespace sluice::cuda {

// The words begin with the address of each of the formula's operands, of each of its results, and of its
// partials.
ElementwiseSource PrintChain(const ChainFormula& formula, const ChainGrid& grid);

}  // namespace sluice::cuda

// Which chains a product may lead.
#pragma once

#include "kernels/cuda/chain_formula.h"

namespace sluice::cuda {

// Whether cuDNN has an engine for the product with the rest as its epilogue, and that can save more than it
// costs to compile.
bool SuitsCudnn(const ChainFormula& formula);

}  // namespace sluice::cuda

// A product and its followers as one of cuDNN's graphs.
#pragma once

#include "kernels/cuda/chain_formula.h"
#include "kernels/cuda/runtime/tuning.h"

namespace sluice::cuda {

// The fastest of `apart`, and of what `complete` makes of each of cuDNN's engines. Those leave their sums as
// one part's partials.
absl::StatusOr<Launcher> FusedOrApart(const Preparation& preparation, const ChainFormula& formula,
                                      const std::function<Launcher(const Launcher&)>& complete,
                                      Preparing apart);

}  // namespace sluice::cuda

// Cases for what only the CUDA back end does.
#pragma once

#include <vector>

#include "core/backend/device.h"
#include "test/kernels/op_table.h"

namespace sluice::test {

// Gradients of attention with every score below -88.7, where exp(0 - log sum) overflows. The names of those
// that cuDNN is known to get wrong have "declined".
std::vector<OpCase> LowScoreCases();
// ReLU epilogues, with a NaN in the first input.
std::vector<OpCase> NanEpilogueCases();
// Convolutions whose batch goes in three parts.
std::vector<OpCase> PartedConvCases();
// Convolutions and weight gradients that are products of patches.
std::vector<OpCase> PatchConvCases();
// Likewise those that are convolutions of blocks of pixels.
std::vector<OpCase> StemConvCases();
// The forms in which norms, attention and the class sums absorb their neighbours. In neighbour_cases.cc.
std::vector<OpCase> NeighbourCases();

// Attention whose dropout has local draws, and so no reference. Its result shows the mask, which must keep
// the right share, be the gradient's too, and change with the key, the step and the share. In local_draws.cc.
absl::Status CheckLocalDraws(Device& device, Stream& stream);

// All of the cases, with LibraryEpilogueCases and LedChainCases.
std::vector<OpCase> LibraryCases();

}  // namespace sluice::test

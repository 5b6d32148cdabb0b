// Convolutions that are made of other ops.
#pragma once

#include <optional>

#include "kernels/cuda/runtime/tuning.h"

namespace sluice::cuda {

// One launch of what `prepare` gives for each part of the batch, as conv_sizes.h cuts it.
absl::StatusOr<Launcher> PrepareInParts(const Preparation& preparation, Preparer prepare);

// Windows that tile the image, as a vision transformer's patches do, are the rows of a matrix product.
// Offered for a plain convolution or its weight's gradient, where cuDNN would have to pad the channels.
std::optional<Candidate> ProductOfPatches(const Preparation& preparation);

// A strided convolution of few channels, as a stem is, is also one of stride 1 over blocks of pixels. For
// that cuDNN has better engines, which copy nothing. Offered for the same two ops.
std::optional<Candidate> ConvolutionOfBlocks(const Preparation& preparation);

}  // namespace sluice::cuda

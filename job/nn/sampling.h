// Sampling images at computed positions, as spatial transformers do. Both mean what PyTorch's functions do,
// take f32, f16 and bf16, and compute in f32.
#pragma once

#include "core/sampling_options.h"  // IWYU pragma: export
#include "job/scope.h"

namespace sluice::nn {

// x [N,C,H,W] at grid [N,H',W',2] gives [N,C,H',W'], and [N,C,D,H,W] at [N,D',H',W',3] likewise. Coordinates
// come width first, and span the image from -1 to 1. An infinite one is far outside. A NaN, or an infinity
// that is to be reflected, gives NaN, and no gradient to x.
Value GridSample(Value x, Value grid, const GridSampleOptions& options = {},
                 Caller caller = Caller::current());

// The grid that applies theta [N,2,3] to an output of `size` [N,C,H,W], or theta [N,3,4] to [N,C,D,H,W].
Value AffineGrid(Value theta, const Shape& size, bool align_corners = false,
                 Caller caller = Caller::current());

}  // namespace sluice::nn

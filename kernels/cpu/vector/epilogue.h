// What the loops that finish a convolution's sums share.
#pragma once

#include "kernels/cpu/vector/simd.h"

namespace sluice::cpu::SLUICE_ISA {

// Keeps a NaN.
SLUICE_PORTABLE Vector Rectify(const Vector& x) { return x < 0 ? Vector{} : x; }

// Stores the first `count` lanes of the sums for the channels from `at` on. `y` is their pixel.
SLUICE_PORTABLE void StoreFinished(Vector sums, const Epilogue& epilogue, int64_t at, int64_t count,
                                   float* y) {
  if (epilogue.bias != nullptr) sums += LoadFirst(epilogue.bias + at, count);
  if (epilogue.residual != nullptr) sums += LoadFirst(epilogue.residual + at, count);
  StoreFirst(epilogue.relu ? Rectify(sums) : sums, count, y + at);
}

FinishLoop Finish;
DepthwiseLoop Depthwise;

}  // namespace sluice::cpu::SLUICE_ISA

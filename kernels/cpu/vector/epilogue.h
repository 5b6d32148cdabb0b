// What the loops that finish a convolution's sums share.
#pragma once

#include "kernels/cpu/vector/simd.h"

namespace sluice::cpu::SLUICE_ISA {

// Calls `visit` with the row and the vector of each of a tile's sums, which stay in registers.
template <int kRows, int kVectors, typename Visit>
SLUICE_PORTABLE void ForEachSum(Visit visit) {
#pragma GCC unroll 6
  for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) visit(i, j);
  }
}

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
void MultiplyGroups(GroupProduct& product);

}  // namespace sluice::cpu::SLUICE_ISA

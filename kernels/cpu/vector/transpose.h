// Transposes a square of vectors in registers.
#pragma once

#include <utility>

#include "kernels/cpu/vector/simd.h"

namespace sluice::cpu::SLUICE_ISA {

// Exchanges the lanes of `low` that have `kBit` set with those of `high` that have not.
template <int kBit, int... kLane>
SLUICE_PORTABLE void SwapLanes(Vector& low, Vector& high, std::integer_sequence<int, kLane...> /*lanes*/) {
  const Vector first = __builtin_shufflevector(low, high, (kLane & kBit ? kLanes + kLane - kBit : kLane)...);
  high = __builtin_shufflevector(low, high, (kLane & kBit ? kLanes + kLane : kLane + kBit)...);
  low = first;
}

template <int kBit = kLanes / 2>
SLUICE_PORTABLE void Transpose(Vector (&rows)[kLanes]) {
#pragma GCC unroll 16
  for (int row = 0; row < kLanes; ++row) {
    if ((row & kBit) == 0)
      SwapLanes<kBit>(rows[row], rows[row + kBit], std::make_integer_sequence<int, kLanes>{});
  }
  if constexpr (kBit > 1) Transpose<kBit / 2>(rows);
}

}  // namespace sluice::cpu::SLUICE_ISA

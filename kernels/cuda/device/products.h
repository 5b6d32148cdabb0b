// The arguments of our kernels that multiply matrices.
#pragma once

#include <cstdint>

#include "core/base/half.h"
#include "kernels/cuda/device/geometry.h"

namespace sluice::cuda {

// A block computes a square of this side, of one member's result.
inline constexpr int kProductTile = 64;

// The members that one launch holds. Their 8 KiB are a quarter of what CUDA allows, since each launch copies
// all of its arguments, used or not.
inline constexpr int kMembersPerLaunch = 128;

template <typename T>
struct GroupedProducts {
  struct Member {
    const T* a = nullptr;
    const T* b = nullptr;
    const T* bias = nullptr;  // Optional.
    T* result = nullptr;
    int64_t rows = 0;
    int64_t columns = 0;
    int64_t depth = 0;
    int64_t first_block = 0;  // Each member has at least one.
  };

  int count = 0;
  bool a_by_columns = false;
  bool b_by_columns = false;
  Member members[kMembersPerLaunch];
};

#define SLUICE_PRODUCT_KERNELS(X) \
  X(GroupedProducts<float>, 1)    \
  X(GroupedProducts<Half>, 1)     \
  X(GroupedProducts<BFloat>, 1)

}  // namespace sluice::cuda

// The arguments of our kernels that multiply matrices.
#pragma once

#include <cstdint>

#include "core/base/half.h"
#include "kernels/cuda/cutlass/problems.h"
#include "kernels/cuda/device/geometry.h"
#include "kernels/shared/float_format.h"
#include "kernels/shared/routing.h"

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

// Has a block for each matrix, and one for the rows that choose none. A first launch, without `order`, counts
// their rows, and a second lists them, matrix after matrix.
struct SortChoices {
  Routes routes;
  const int64_t* choices = nullptr;
  int64_t* counts = nullptr;
  int64_t* order = nullptr;
};

// Has blocks for as many tiles as any choices could need, of which the spare ones end at once.
template <typename T>
struct RoutedProducts {
  bool outer = false;
  bool transposed = false;
  bool f32_result = false;
  int64_t matrices = 0;
  int64_t width = 0;  // Of the rows of a.
  int64_t columns = 0;
  const int64_t* counts = nullptr;
  const int64_t* order = nullptr;
  const T* a = nullptr;
  const T* b = nullptr;
  void* result = nullptr;
};

// These three get a product of 16-bit floats ready for CUTLASS. The first two have a thread for each problem.
struct ListMembers {
  GroupedProducts<uint16_t> group;
  Problems problems;
};

// Its operands and result lie in the list's order.
struct ListRoutes {
  RoutedProducts<uint16_t> product;
  const uint16_t* zeros = nullptr;
  Problems problems;
};

// Copies the rows that choose a matrix into the list's order, or back. The others then become zeros. It has a
// block for each row.
struct SortRows {
  bool back = false;
  int64_t rows = 0;
  int64_t packs = 0;                  // In a row.
  const int64_t* unrouted = nullptr;  // Their count.
  const int64_t* order = nullptr;
  const void* from = nullptr;
  void* to = nullptr;
};

#define SLUICE_PRODUCT_KERNELS(X) \
  X(ListMembers, 1)               \
  X(ListRoutes, 1)                \
  X(SortRows, 1)                  \
  X(GroupedProducts<float>, 1)    \
  X(GroupedProducts<Half>, 1)     \
  X(GroupedProducts<BFloat>, 1)   \
  X(SortChoices, 1)               \
  X(RoutedProducts<float>, 1)     \
  X(RoutedProducts<Half>, 1)      \
  X(RoutedProducts<BFloat>, 1)

}  // namespace sluice::cuda

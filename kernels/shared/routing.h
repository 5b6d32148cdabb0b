// The sizes of a product whose rows choose their matrices.
#pragma once

#include <cstdint>

#include "core/base/portable.h"

namespace sluice {

struct KernelSpec;

struct Routes {
  int64_t rows = 0;  // Of all groups.
  int64_t group_rows = 0;
  int64_t matrices = 0;
  int64_t group_matrices = 0;

  // `matrices` if the row chooses none.
  SLUICE_PORTABLE int64_t MatrixOf(int64_t row, int64_t choice) const {
    return choice < 0 || choice >= group_matrices ? matrices : row / group_rows * group_matrices + choice;
  }
};

// For kRoutedMatMul and kRoutedOuterProducts.
Routes RoutesOf(const KernelSpec& spec);

}  // namespace sluice

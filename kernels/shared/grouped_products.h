// A batched or grouped matmul as a list of plain products.
#pragma once

#include <cstdint>
#include <vector>

#include "core/backend/kernel_spec.h"

namespace sluice {

// An operand as the product reads it, after any transposition.
struct DenseMatrix {
  int64_t rows = 0;
  int64_t columns = 0;
  bool by_columns = false;

  int64_t size() const { return rows * columns; }
  // The length of the rows or columns that follow each other in memory.
  int64_t pitch() const { return by_columns ? rows : columns; }
  int64_t OffsetOf(int64_t row, int64_t column) const {
    return by_columns ? column * rows + row : row * columns + column;
  }
};

// Products of one shape, whose matrices follow each other in each tensor.
struct ProductSeries {
  DenseMatrix a;
  DenseMatrix b;
  int64_t count = 1;

  DenseMatrix result() const { return {a.rows, b.columns}; }
};

// A batch is one long series, and a group is many series of one. Of n, series i reads the inputs i, n + i
// and, if there is a bias, 2 n + i, and writes output i.
struct Products {
  DType dtype = DType::kF32;
  std::vector<ProductSeries> series;
};

// For kGroupedMatMul, or kMatMul with neither an epilogue nor a packed operand.
Products ProductsOf(const KernelSpec& spec);

}  // namespace sluice

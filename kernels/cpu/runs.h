// Walks a strided operand of a loop nest, one stretch of the innermost loop at a time.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/mesh.h"
#include "kernels/iteration.h"

namespace sluice::cpu {

// Calls visit(position, offset, length) for the points of `range`, in order. `position` counts from the
// start of the range; `offset` is the operand's there, and advances by strides.back() within the run.
template <typename Visit>
void ForEachRun(const std::vector<int64_t>& sizes, const Strides& strides, Range range, Visit visit) {
  if (range.size == 0) return;
  const size_t outer = sizes.size() - 1;
  const int64_t columns = sizes[outer];
  const int64_t rows = outer > 0 ? sizes[outer - 1] : 1;
  const int64_t row_stride = outer > 0 ? strides[outer - 1] : 0;
  int64_t column = range.begin % columns;
  int64_t row = range.begin / columns;
  for (int64_t position = 0; position < range.size;) {
    int64_t offset = 0;
    int64_t rest = row;
    for (size_t level = outer; level-- > 0; rest /= sizes[level])
      offset += rest % sizes[level] * strides[level];
    for (const int64_t end = row - row % rows + rows; row < end && position < range.size; ++row) {
      const int64_t length = std::min(columns - column, range.size - position);
      visit(position, offset + column * strides[outer], length);
      position += length;
      offset += row_stride;
      column = 0;
    }
  }
}

// Copy the points of `range` between a strided operand and dense memory that begins with the first.
void Gather(const std::vector<int64_t>& sizes, const Strides& strides, Range range, int64_t element_bytes,
            const void* strided, void* dense);
void Scatter(const std::vector<int64_t>& sizes, const Strides& strides, Range range, int64_t element_bytes,
             const void* dense, void* strided);

}  // namespace sluice::cpu

// Walks operands run by run: a strided one in blocks of a loop nest's two innermost loops, a 16-bit one as
// f32.
#pragma once

#include <algorithm>
#include <cstdint>

#include "absl/functional/function_ref.h"
#include "core/backend/mesh.h"
#include "kernels/cpu/vector/element_loops.h"
#include "kernels/shared/iteration.h"

namespace sluice::cpu {

// Calls visit(position, offset, block) for the points of `range`, in order. `position` counts from the start
// of the range, and `offset` is the operand's there. A part of a row is a block by itself.
template <typename Visit>
void ForEachBlock(const std::vector<int64_t>& sizes, const Strides& strides, Range range, Visit visit) {
  const size_t last = sizes.size() - 1;
  const int64_t columns = sizes[last];
  const int64_t rows = last > 0 ? sizes[last - 1] : 1;
  for (int64_t position = 0; position < range.size;) {
    const int64_t at = range.begin + position;
    const int64_t left = range.size - position;
    int64_t offset = 0;
    int64_t rest = at;
    for (size_t level = last; level > 0; rest /= sizes[level--])
      offset += rest % sizes[level] * strides[level];
    offset += rest * strides[0];
    Block block{1, std::min(columns - at % columns, left), last > 0 ? strides[last - 1] : 0, strides[last]};
    if (last > 0 && block.columns == columns)
      block.rows = std::min(rows - at / columns % rows, left / columns);
    visit(position, offset, block);
    position += block.rows * block.columns;
  }
}

// As above with visit(position, offset, length) for each row, within which `offset` advances by
// strides.back().
template <typename Visit>
void ForEachRun(const std::vector<int64_t>& sizes, const Strides& strides, Range range, Visit visit) {
  ForEachBlock(sizes, strides, range, [&](int64_t position, int64_t offset, const Block& block) {
    for (int64_t row = 0; row < block.rows; ++row)
      visit(position + row * block.columns, offset + row * block.row_stride, block.columns);
  });
}

// Copy the points of `range` between a strided operand and dense memory that begins with the first. Elements
// have `width` bytes.
void Gather(const ElementLoops& loops, const std::vector<int64_t>& sizes, const Strides& strides, Range range,
            int64_t width, const void* strided, void* dense);
void Scatter(const ElementLoops& loops, const std::vector<int64_t>& sizes, const Strides& strides,
             Range range, int64_t width, const void* dense, void* strided);

// Lets loops over floats work on runs of an f32, f16 or bf16 tensor. A 16-bit run goes by way of `spare`,
// which has room for it.
class FloatRuns {
 public:
  FloatRuns(const ElementLoops& loops, DType dtype) : loops_(loops), dtype_(dtype) {}

  const float* Read(const void* tensor, Range run, float* spare) const;
  // Stores what `compute` writes to the floats that it is given.
  void Write(void* tensor, Range run, float* spare, absl::FunctionRef<void(float*)> compute) const;

 private:
  const ElementLoops& loops_;
  DType dtype_;
};

}  // namespace sluice::cpu

// The inner loops of elementwise kernels, copies and reductions.
#pragma once

#include <cstdint>

#include "core/backend/expr.h"

namespace sluice::cpu {

// Over `count` elements. `out` may be one of the operands, of which a loop reads as many as it needs.
using ElementLoop = void (*)(void* out, const void* a, const void* b, const void* c, int64_t count);

// `rows` of `columns` elements each, and how far apart those are in a strided operand.
struct Block {
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t row_stride = 0;
  int64_t column_stride = 0;
};

// The columns of a block are neighbours here.
template <typename T, typename Total>
struct ReduceLoops {
  // Combines all of a block with `total`.
  Total (*all)(const Block& block, const T* x, Total total);
  // Combines each column with its total.
  void (*columns)(const Block& block, const T* x, Total* totals);
};

struct BlockLoops {
  // Copy a block of elements of `width` bytes from a strided operand to dense memory, and back.
  void (*gather)(const Block& block, int64_t width, const void* strided, void* dense);
  void (*scatter)(const Block& block, int64_t width, const void* dense, void* strided);

  ReduceLoops<float, double> sum_floats;
  ReduceLoops<int64_t, uint64_t> sum_integers;
  ReduceLoops<float, float> max_floats;
  ReduceLoops<int64_t, int64_t> max_integers;
};

// Elements are floats, which include bools, or 64-bit integers.
struct ElementLoops {
  // Select and the ops of core/backend/scalar_ops.h, by the kind of their last operand.
  ElementLoop (*apply)(ScalarOp op, bool floats);
  // From and to a tensor's own element type.
  ElementLoop (*load)(DType dtype);
  ElementLoop (*store)(DType dtype);
  ElementLoop fill_float, fill_integer;
  ElementLoop float_to_integer, integer_to_float, float_to_bool, integer_to_bool;
  const BlockLoops* blocks;
};

}  // namespace sluice::cpu

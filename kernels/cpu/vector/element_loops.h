// The inner loops of elementwise kernels.
#pragma once

#include <cstdint>

#include "core/expr.h"

namespace sluice::cpu {

// Over `count` elements. `out` may be one of the operands, of which a loop reads as many as it needs.
using ElementLoop = void (*)(void* out, const void* a, const void* b, const void* c, int64_t count);

// Elements are floats, which include bools, or 64-bit integers.
struct ElementLoops {
  // Select and the ops of core/scalar_ops.h, by the kind of their last operand.
  ElementLoop (*apply)(ScalarOp op, bool floats);
  // From and to a tensor's own element type.
  ElementLoop (*load)(DType dtype);
  ElementLoop (*store)(DType dtype);
  ElementLoop fill_float, fill_integer;
  ElementLoop float_to_integer, integer_to_float, float_to_bool, integer_to_bool;
};

}  // namespace sluice::cpu

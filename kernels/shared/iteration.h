// The fewest loops that visit a tensor in memory order, and where each operand is at every point.
#pragma once

#include <cstdint>
#include <vector>

#include "core/backend/tensor_type.h"

namespace sluice {

using Strides = std::vector<int64_t>;  // In elements.

// Loops from outermost to innermost. There is always one, and none of size 1 unless it is the only one.
struct LoopNest {
  std::vector<int64_t> sizes;
  std::vector<Strides> strides;  // For each operand, one for each loop.

  int64_t size() const { return ElementCount(sizes); }
};

// Visits `space` in its memory order. Each of `operands` has a stride for each logical axis of `space`.
// Neighbouring axes become one loop where every operand allows it.
LoopNest CollapseLoops(const TensorType& space, const std::vector<Strides>& operands);

// As above, for operands that broadcast to the shape of `space` as in NumPy; their stride is 0 where they
// do. An elementwise op passes (output, inputs), and a reduction (input, {input, output}).
LoopNest BroadcastLoops(const TensorType& space, const std::vector<TensorType>& operands);

// Visits a dense `box` that lies at `starts` in `whole`, as slice and pad do.
struct BoxLoops {
  LoopNest loops;      // Its one operand is `whole`.
  int64_t offset = 0;  // Of the box's first element in `whole`.
};
BoxLoops LoopsOverBox(const TensorType& box, const TensorType& whole, const Shape& starts);

}  // namespace sluice

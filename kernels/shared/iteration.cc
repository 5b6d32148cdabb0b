#include "kernels/shared/iteration.h"

#include <numeric>

namespace sluice {

LoopNest CollapseLoops(const TensorType& space, const std::vector<Strides>& operands) {
  if (space.size() <= 1) return {{space.size()}, std::vector<Strides>(operands.size(), Strides{0})};
  LoopNest nest{{}, std::vector<Strides>(operands.size())};
  for (const int64_t axis : space.layout.Order(space.shape.size())) {
    const int64_t size = space.shape[axis];
    if (size == 1) continue;
    bool joins = !nest.sizes.empty();
    for (size_t i = 0; joins && i < operands.size(); ++i) {
      joins = nest.strides[i].back() == operands[i][axis] * size;
    }
    if (!joins) nest.sizes.push_back(1);
    nest.sizes.back() *= size;
    for (size_t i = 0; i < operands.size(); ++i) {
      nest.strides[i].resize(nest.sizes.size());
      nest.strides[i].back() = operands[i][axis];
    }
  }
  return nest;
}

LoopNest BroadcastLoops(const TensorType& space, const std::vector<TensorType>& operands) {
  std::vector<Strides> strides;
  for (const TensorType& operand : operands) {
    const Strides own = operand.strides();
    Strides& aligned = strides.emplace_back(space.shape.size());
    for (int64_t axis = 0; axis < operand.rank(); ++axis) {
      if (operand.shape[axis] != 1) aligned[axis + space.rank() - operand.rank()] = own[axis];
    }
  }
  return CollapseLoops(space, strides);
}

BoxLoops LoopsOverBox(const TensorType& box, const TensorType& whole, const Shape& starts) {
  const Strides strides = whole.strides();
  return {CollapseLoops(box, {strides}),
          std::inner_product(starts.begin(), starts.end(), strides.begin(), int64_t{0})};
}

}  // namespace sluice

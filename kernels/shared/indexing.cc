#include "kernels/shared/indexing.h"

namespace sluice {

AroundAxis SplitAtAxis(const KernelSpec& spec, const TensorType& type) {
  const int64_t axis = spec.attrs.Int("axis");
  AroundAxis split{.size = type.shape[axis]};
  bool passed = false;
  for (const int64_t dim : type.layout.Order(type.shape.size())) {
    passed |= dim == axis;
    if (dim != axis) (passed ? split.inner : split.outer) *= type.shape[dim];
  }
  return split;
}

HeldPlaces PlacesOf(const KernelSpec& spec, const TensorType& type) {
  const int64_t size = type.shape[spec.attrs.Int("axis")];
  if (!spec.attrs.Has("places")) return {0, size, size};
  return {spec.attrs.Int("start"), size, spec.attrs.Int("places")};
}

Update UpdateOf(const KernelSpec& scatter) { return static_cast<Update>(scatter.attrs.Int("combine")); }

std::vector<Shape> StartsOfParts(const KernelSpec& concat) {
  const int64_t axis = concat.attrs.Int("axis");
  std::vector<Shape> starts;
  starts.reserve(concat.inputs.size());
  Shape next(concat.outputs[0].shape.size(), 0);
  for (const TensorType& part : concat.inputs) {
    starts.push_back(next);
    next[axis] += part.shape[axis];
  }
  return starts;
}

BoxLoops IotaLoops(const KernelSpec& iota) {
  Strides strides(iota.outputs[0].shape.size());
  strides[iota.attrs.Int("axis")] = 1;
  return {CollapseLoops(iota.outputs[0], {strides}), iota.attrs.Int("start")};
}

BoxLoops RandomLoops(const KernelSpec& random) {
  return LoopsOverBox(random.outputs[0], {.shape = random.attrs.Ints("whole_shape")},
                      random.attrs.Ints("starts"));
}

}  // namespace sluice

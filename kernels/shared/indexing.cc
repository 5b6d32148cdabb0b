#include "kernels/shared/indexing.h"
#include "core/ops/ops.h"

namespace sluice {

AroundAxis SplitAtAxis(const KernelSpec& spec, const TensorType& type) {
  const int64_t axis = spec.attrs.As<ops::Along>().axis;
  AroundAxis split{.size = type.shape[axis]};
  bool passed = false;
  for (const int64_t dim : type.layout.Order(type.shape.size())) {
    passed |= dim == axis;
    if (dim != axis) (passed ? split.inner : split.outer) *= type.shape[dim];
  }
  return split;
}

HeldPlaces PlacesOf(const KernelSpec& spec, const TensorType& type) {
  const auto& [along, places, start] = spec.attrs.As<ops::GatherAttrs>();
  const int64_t size = type.shape[along.axis];
  return {start, size, places.value_or(size)};
}

Update UpdateOf(const KernelSpec& scatter) {
  return static_cast<Update>(scatter.attrs.As<ops::ScatterAttrs>().combine);
}

std::vector<Shape> StartsOfParts(const KernelSpec& concat) {
  const int64_t axis = concat.attrs.As<ops::Along>().axis;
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
  strides[iota.attrs.As<ops::IotaAttrs>().axis] = 1;
  return {CollapseLoops(iota.outputs[0], {strides}), iota.attrs.As<ops::IotaAttrs>().start};
}

BoxLoops RandomLoops(const KernelSpec& random) {
  return LoopsOverBox(random.outputs[0], {.shape = random.attrs.As<ops::RandomAttrs>().whole_shape},
                      random.attrs.As<ops::RandomAttrs>().starts);
}

}  // namespace sluice

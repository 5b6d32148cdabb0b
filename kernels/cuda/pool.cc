#include "kernels/cuda/ops.h"

namespace sluice::cuda {
namespace {

PoolGeometry GeometryOf(const KernelSpec& spec, const Shape& image, const Shape& pooled) {
  const auto axis = [&](int i) {
    return PoolAxis{.image = image[2 + i],
                    .pooled = pooled[2 + i],
                    .window = spec.attrs.Ints("window")[i],
                    .stride = spec.attrs.Ints("strides")[i],
                    .pad = spec.attrs.Ints("pads")[i]};
  };
  return {.count = spec.outputs[0].size(), .channels = image[1], .height = axis(0), .width = axis(1)};
}

template <typename Arguments>
absl::Status LaunchPool(const Arguments& kernel, const CudaStream& stream) {
  const int lanes = LanesFor(kernel.geometry.channels);
  return LaunchLanes(lanes, kernel, BlocksFor(kernel.geometry.count, lanes), stream);
}

}  // namespace

absl::StatusOr<Launcher> PrepareMaxPool(const Preparation& preparation) {
  const KernelSpec& spec = preparation.spec;
  const PoolGeometry geometry = GeometryOf(spec, spec.inputs[0].shape, spec.outputs[0].shape);
  return [geometry](CudaStream& stream, const KernelArgs& args) {
    return LaunchPool(MaxPool{.geometry = geometry,
                              .x = Operand<float>(args.inputs, 0),
                              .y = Operand<float>(args.outputs, 0),
                              .choice = Operand<uint8_t>(args.outputs, 1)},
                      stream);
  };
}

absl::StatusOr<Launcher> PrepareMaxPoolGrad(const Preparation& preparation) {
  const KernelSpec& spec = preparation.spec;
  const PoolGeometry geometry = GeometryOf(spec, spec.outputs[0].shape, spec.inputs[0].shape);
  return [geometry](CudaStream& stream, const KernelArgs& args) {
    return LaunchPool(MaxPoolGrad{.geometry = geometry,
                                  .dy = Operand<float>(args.inputs, 0),
                                  .choice = Operand<uint8_t>(args.inputs, 1),
                                  .dx = Operand<float>(args.outputs, 0)},
                      stream);
  };
}

}  // namespace sluice::cuda

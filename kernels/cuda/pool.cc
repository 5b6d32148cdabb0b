#include "kernels/pool.h"
#include "kernels/cuda/ops.h"

namespace sluice::cuda {
namespace {

PoolGeometry GeometryOf(const KernelSpec& spec) {
  return {.count = spec.outputs[0].size(),
          .channels = spec.outputs[0].shape[1],
          .height = PoolAxisOf<PoolAxis>(spec, 0),
          .width = PoolAxisOf<PoolAxis>(spec, 1)};
}

template <typename Arguments>
absl::Status LaunchPool(const Arguments& kernel, const CudaStream& stream) {
  const int lanes = LanesFor(kernel.geometry.channels);
  return LaunchLanes(lanes, kernel, BlocksFor(kernel.geometry.count, lanes), stream);
}

}  // namespace

absl::StatusOr<Launcher> PrepareMaxPool(const Preparation& preparation) {
  const PoolGeometry geometry = GeometryOf(preparation.spec);
  const FloatFormat format = FormatOf(preparation.spec.inputs[0].dtype);
  return [geometry, format](CudaStream& stream, const KernelArgs& args) {
    return LaunchPool(MaxPool{.geometry = geometry,
                              .format = format,
                              .x = args.inputs[0],
                              .y = args.outputs[0],
                              .choice = Operand<uint8_t>(args.outputs, 1)},
                      stream);
  };
}

absl::StatusOr<Launcher> PrepareMaxPoolGrad(const Preparation& preparation) {
  const PoolGeometry geometry = GeometryOf(preparation.spec);
  const FloatFormat format = FormatOf(preparation.spec.inputs[0].dtype);
  return [geometry, format](CudaStream& stream, const KernelArgs& args) {
    return LaunchPool(MaxPoolGrad{.geometry = geometry,
                                  .format = format,
                                  .dy = args.inputs[0],
                                  .choice = Operand<uint8_t>(args.inputs, 1),
                                  .dx = args.outputs[0]},
                      stream);
  };
}

}  // namespace sluice::cuda

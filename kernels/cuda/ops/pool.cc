#include "kernels/shared/pool.h"

#include <algorithm>

#include "core/ops/ops.h"
#include "kernels/cuda/runtime/ops.h"

namespace sluice::cuda {
namespace {

int PoolLanes(const KernelSpec& spec) {
  // Wide kernels also count a padded image's rows and columns in 32 bits.
  if (std::ranges::max(spec.attrs.As<ops::PoolAttrs>().window) > UINT16_MAX) return 1;
  return LanesFor(spec, spec.inputs[0].dtype, spec.inputs[0].shape[1]);
}

PoolGeometry GeometryOf(const KernelSpec& spec, int lanes) {
  const Shape& shape = spec.outputs[0].shape;
  const Shape& strides = spec.attrs.As<ops::PoolAttrs>().strides;
  return {.packs = spec.outputs[0].size() / lanes,
          .sizes = {DivisorOf(shape[2]), DivisorOf(shape[3]), DivisorOf(shape[1] / lanes)},
          .height = PoolAxisOf<PoolAxis>(spec, 0),
          .width = PoolAxisOf<PoolAxis>(spec, 1),
          .row_stride = DivisorOf(strides[0]),
          .column_stride = DivisorOf(strides[1])};
}

template <typename Arguments>
absl::Status LaunchPool(int lanes, const Arguments& kernel, const CudaStream& stream) {
  return LaunchLanes(lanes, kernel, BlocksFor(kernel.geometry.packs), stream);
}

absl::StatusOr<Launcher> PrepareMaxPool(const Preparation& preparation) {
  const int lanes = PoolLanes(preparation.spec);
  const PoolGeometry geometry = GeometryOf(preparation.spec, lanes);
  const FloatFormat format = FormatOf(preparation.spec.inputs[0].dtype);
  return [=](CudaStream& stream, const KernelArgs& args) {
    return LaunchPool(lanes,
                      MaxPool{.geometry = geometry,
                              .format = format,
                              .x = args.inputs[0],
                              .y = args.outputs[0],
                              .choice = Operand<uint8_t>(args.outputs, 1)},
                      stream);
  };
}

absl::StatusOr<Launcher> PrepareMaxPoolGrad(const Preparation& preparation) {
  const int lanes = PoolLanes(preparation.spec);
  const PoolGeometry geometry = GeometryOf(preparation.spec, lanes);
  const FloatFormat format = FormatOf(preparation.spec.inputs[0].dtype);
  return [=](CudaStream& stream, const KernelArgs& args) {
    return LaunchPool(lanes,
                      MaxPoolGrad{.geometry = geometry,
                                  .format = format,
                                  .dy = args.inputs[0],
                                  .choice = Operand<uint8_t>(args.inputs, 1),
                                  .dx = args.outputs[0]},
                      stream);
  };
}

const KernelEntry kMaxPoolEntry(ops::kMaxPool, PrepareMaxPool);
const KernelEntry kMaxPoolGradEntry(ops::kMaxPoolGrad, PrepareMaxPoolGrad);

}  // namespace
}  // namespace sluice::cuda

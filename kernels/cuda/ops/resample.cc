#include "kernels/cuda/runtime/ops.h"

namespace sluice::cuda {
namespace {

absl::StatusOr<Launcher> PrepareResample(const Preparation& preparation) {
  const KernelSpec& spec = preparation.spec;
  const TensorType& x = spec.inputs[0];
  const TensorType& y = spec.outputs[0];
  const int64_t depth = x.layout.row_major() ? 1 : x.shape[1];
  const int lanes = LanesFor(spec, x.dtype, depth);
  const auto axis = [&](size_t table) {
    return Resample::Axis{x.shape[1 + table], static_cast<int>(spec.inputs[table].shape[1] - 1)};
  };
  Resample kernel{FormatOf(x.dtype),
                  y.size() / lanes,
                  {DivisorOf(y.shape[2]), DivisorOf(y.shape[3]), DivisorOf(depth / lanes)},
                  axis(1),
                  axis(2)};
  return [kernel, lanes](CudaStream& stream, const KernelArgs& args) mutable {
    kernel.x = args.inputs[0];
    kernel.rows.table = Operand<float>(args.inputs, 1);
    kernel.columns.table = Operand<float>(args.inputs, 2);
    kernel.y = args.outputs[0];
    return LaunchLanes(lanes, kernel, BlocksFor(kernel.packs), stream);
  };
}

const KernelEntry kResampleEntry(ops::kResample, PrepareResample);

}  // namespace
}  // namespace sluice::cuda

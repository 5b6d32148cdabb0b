#include "kernels/cuda/runtime/ops.h"

namespace sluice::cuda {
namespace {

absl::StatusOr<Launcher> PrepareRotate(const Preparation& preparation) {
  const KernelSpec& spec = preparation.spec;
  TensorType half = spec.inputs[0];
  half.shape.back() /= 2;
  const int lanes = LanesFor(spec, half.dtype, half.shape.back());
  const LoopNest angles = InPacks({BroadcastLoops(half, {spec.inputs[1]})}, lanes).loops;
  Rotate kernel{FormatOf(half.dtype), half.size() / lanes, DivisorOf(half.shape.back() / lanes)};
  ASSIGN_OR_RETURN(kernel.angles, MakeIndexMap(angles.sizes, angles.strides[0]));
  return [kernel, lanes](CudaStream& stream, const KernelArgs& args) mutable {
    kernel.x = args.inputs[0];
    kernel.cosines = Operand<float>(args.inputs, 1);
    kernel.sines = Operand<float>(args.inputs, 2);
    kernel.y = args.outputs[0];
    return LaunchLanes(lanes, kernel, BlocksFor(kernel.pairs), stream);
  };
}

const KernelEntry kRotateEntry(ops::kRotate, PrepareRotate);

}  // namespace
}  // namespace sluice::cuda

#include <bit>

#include "core/ops/norm.h"
#include "kernels/cuda/runtime/ops.h"

namespace sluice::cuda {
namespace {

struct GroupsLaunch {
  explicit GroupsLaunch(const KernelSpec& spec) {
    const auto [count, eps] = spec.attrs.As<ops::GroupNormAttrs>();
    const TensorType& x = spec.inputs[0];
    const int64_t width = x.shape[1] / count;
    const int64_t pixels = ElementCount({x.shape.begin() + 2, x.shape.end()});
    lanes = LanesFor(spec, x.dtype, width);
    blocks = x.shape[0] * count;
    groups = {.norm = {pixels * width, static_cast<float>(eps), /*centered=*/true},
              .format = FormatOf(x.dtype),
              .groups = count,
              .pixels = pixels,
              .packs = width / lanes,
              .across = static_cast<int>(std::bit_ceil(std::min<uint64_t>(width / lanes, kBlockThreads)))};
  }

  // With the addresses of inputs `x` and `x` + 1.
  NormGroups At(const KernelArgs& args, size_t x) const {
    NormGroups bound = groups;
    bound.x = args.inputs[x];
    bound.gamma = Operand<float>(args.inputs, x + 1);
    return bound;
  }

  int lanes = 1;
  int64_t blocks = 0;
  NormGroups groups;
};

absl::StatusOr<Launcher> PrepareGroupNorm(const Preparation& preparation) {
  return [launch = GroupsLaunch(preparation.spec)](CudaStream& stream, const KernelArgs& args) {
    const NormalizeGroups kernel{launch.At(args, 0), Operand<float>(args.inputs, 2), args.outputs[0]};
    return LaunchLanes(launch.lanes, kernel, launch.blocks, stream);
  };
}

absl::StatusOr<Launcher> PrepareGroupNormGrad(const Preparation& preparation) {
  return [launch = GroupsLaunch(preparation.spec)](CudaStream& stream, const KernelArgs& args) {
    const NormalizeGroupsGradient kernel{launch.At(args, 1), args.inputs[0], args.outputs[0],
                                         Operand<float>(args.outputs, 1), Operand<float>(args.outputs, 2)};
    return LaunchLanes(launch.lanes, kernel, launch.blocks, stream);
  };
}

const KernelEntry kGroupNormEntry(ops::kGroupNorm, PrepareGroupNorm);
const KernelEntry kGroupNormGradEntry(ops::kGroupNormGrad, PrepareGroupNormGrad);

}  // namespace
}  // namespace sluice::cuda

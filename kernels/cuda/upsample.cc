#include "kernels/cuda/ops.h"

namespace sluice::cuda {
namespace {

// A thread for every `lanes` of `count` elements.
template <typename Arguments>
Launcher LauncherOf(const NearestGeometry& geometry, int64_t count, int lanes) {
  return [=](CudaStream& stream, const KernelArgs& args) {
    const Arguments kernel{
        {geometry, count, Operand<float>(args.inputs, 0), Operand<float>(args.outputs, 0)}};
    return LaunchLanes(lanes, kernel, BlocksFor(count, lanes), stream);
  };
}

template <typename General, typename Twice>
Launcher Choose(const KernelSpec& spec, bool gradient) {
  const NearestGeometry geometry = NearestGeometryOf(spec, gradient);
  if (!geometry.doubles())
    return LauncherOf<General>(geometry, spec.outputs[0].size(), LanesFor(geometry.depth));
  const int64_t sources = (gradient ? spec.outputs : spec.inputs)[0].size();
  return LauncherOf<Twice>(geometry, sources,
                           LanesFor(geometry.depth == 1 ? geometry.x.sources : geometry.depth));
}

}  // namespace

absl::StatusOr<Launcher> PrepareUpsample(const Preparation& preparation) {
  return Choose<Upsample, UpsampleTwice>(preparation.spec, false);
}

absl::StatusOr<Launcher> PrepareUpsampleGrad(const Preparation& preparation) {
  return Choose<UpsampleGrad, UpsampleTwiceGrad>(preparation.spec, true);
}

}  // namespace sluice::cuda

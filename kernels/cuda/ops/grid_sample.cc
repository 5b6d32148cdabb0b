#include <algorithm>
#include <bit>
#include <cmath>

#include "core/ops/ops.h"
#include "kernels/cuda/libraries/sampler.h"
#include "kernels/cuda/runtime/ops.h"

namespace sluice::cuda {
namespace {

// Neighbouring threads should touch neighbouring addresses: a point's channels if those come last, and
// otherwise one channel of neighbouring points.
GridOperands Arrange(const KernelSpec& spec) {
  const GridGeometry geometry = GridGeometryOf(spec);
  const int64_t lanes =
      geometry.x.channel_stride == 1 ? std::clamp<int64_t>(geometry.channels, 1, kWarpThreads) : 1;
  return {geometry, static_cast<int>(std::bit_width(static_cast<uint64_t>(lanes - 1)))};
}

template <template <Sampler> class Arguments, typename... Rest>
absl::Status LaunchOverPoints(const CudaStream& stream, const GridOperands& operands, Rest... rest) {
  const GridGeometry& geometry = operands.geometry;
  const int64_t blocks = BlocksFor(geometry.samples * geometry.points << operands.lane_bits);
  const auto launch = [&]<Sampler kSampler> {
    return Launch(Arguments<kSampler>{operands, rest...}, blocks, stream);
  };
  if (geometry.axis_taps == 4) return launch.template operator()<Sampler::kCubic2d>();
  if (geometry.axis_taps == 2) {
    return geometry.rank == 2 ? launch.template operator()<Sampler::kLinear2d>()
                              : launch.template operator()<Sampler::kLinear3d>();
  }
  return geometry.rank == 2 ? launch.template operator()<Sampler::kNearest2d>()
                            : launch.template operator()<Sampler::kNearest3d>();
}

// The workspace holds the sums and then the peaks. Scaled, |dy| is below 4 and a point's weights come to less
// than 2, so no sum reaches 2^62.
FixedPointSums SumsIn(void* workspace, const GridGeometry& geometry) {
  FixedPointSums sums{
      .sums = static_cast<decltype(FixedPointSums::sums)>(workspace),
      .unit =
          std::ldexp(1.0F, 59 - static_cast<int>(std::bit_width(static_cast<uint64_t>(geometry.points))))};
  sums.peaks =
      reinterpret_cast<uint32_t*>(sums.sums + geometry.samples * geometry.channels * geometry.pixels);
  return sums;
}

absl::StatusOr<Launcher> PrepareGridSample(const Preparation& preparation) {
  return FasterSampler(
      preparation, [arranged = Arrange(preparation.spec)](CudaStream& stream, const KernelArgs& args) {
        return LaunchOverPoints<SampleGrid>(
            stream, {arranged.geometry, arranged.lane_bits, args.inputs[0], args.inputs[1]}, args.outputs[0]);
      });
}

absl::StatusOr<Launcher> PrepareGridSampleGrad(const Preparation& preparation) {
  const KernelSpec& spec = preparation.spec;
  return [arranged = Arrange(spec),
          input_grad = spec.attrs.As<ops::GridSampleAttrs>().input_grad && spec.inputs[1].size() > 0,
          grid_grad = spec.attrs.As<ops::GridSampleAttrs>().grid_grad,
          workspace_bytes = preparation.workspace_bytes](CudaStream& stream, const KernelArgs& args) {
    const GridGeometry& geometry = arranged.geometry;
    const void* dy = args.inputs[0];
    const FixedPointSums sums = input_grad ? SumsIn(args.workspace, geometry) : FixedPointSums{};
    if (input_grad) {
      RETURN_IF_ERROR(stream.Zero(args.workspace, workspace_bytes));
      const int64_t blocks = BlocksFor(geometry.channels * geometry.points, kPeakElements);
      RETURN_IF_ERROR(
          Launch(FindPeaks{geometry.y, blocks, dy, sums.peaks}, geometry.samples * blocks, stream));
    }
    RETURN_IF_ERROR(LaunchOverPoints<SampleGridGrad>(
        stream, {geometry, arranged.lane_bits, args.inputs[1], args.inputs[2]}, dy, sums,
        grid_grad ? args.outputs.back() : nullptr));
    const int64_t count = input_grad ? geometry.samples * geometry.channels * geometry.pixels : 0;
    return Launch(FinishSums{geometry.x, count, sums, args.outputs[0]}, BlocksFor(count), stream);
  };
}

const KernelEntry kGridSampleEntry(ops::kGridSample, PrepareGridSample);
const KernelEntry kGridSampleGradEntry(ops::kGridSampleGrad, PrepareGridSampleGrad);

}  // namespace
}  // namespace sluice::cuda

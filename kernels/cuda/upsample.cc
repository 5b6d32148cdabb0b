#include "kernels/cuda/ops.h"
#include "kernels/float_format.h"

namespace sluice::cuda {
namespace {

// Over `count` elements, with 128 bits for each thread if rows of `row_length` allow it.
template <template <typename> class Arguments, typename T>
Launcher LauncherOf(const NearestGeometry& geometry, int64_t count, int64_t row_length) {
  const bool wide = row_length % kWideElements<T> == 0;
  const void* function = wide ? EntryOf<Arguments<T>, kWideElements<T>>() : EntryOf<Arguments<T>, 1>();
  const int64_t blocks = BlocksFor(count, wide ? kWideElements<T> : 1);
  return [=](CudaStream& stream, const KernelArgs& args) {
    const Arguments<T> kernel{{geometry, count, Operand<T>(args.inputs, 0), Operand<T>(args.outputs, 0)}};
    return LaunchFunction(function, &kernel, blocks, stream);
  };
}

template <template <typename> class General, template <typename> class Twice, typename T>
Launcher Choose(const KernelSpec& spec, bool gradient) {
  const NearestGeometry geometry = NearestGeometryOf(spec, gradient);
  if (!geometry.doubles()) return LauncherOf<General, T>(geometry, spec.outputs[0].size(), geometry.depth);
  const int64_t sources = (gradient ? spec.outputs : spec.inputs)[0].size();
  return LauncherOf<Twice, T>(geometry, sources, geometry.depth == 1 ? geometry.x.sources : geometry.depth);
}

}  // namespace

absl::StatusOr<Launcher> PrepareUpsample(const Preparation& preparation) {
  const KernelSpec& spec = preparation.spec;
  return spec.inputs[0].dtype == DType::kF32 ? Choose<Upsample, UpsampleTwice, float>(spec, false)
                                             : Choose<Upsample, UpsampleTwice, Half>(spec, false);
}

absl::StatusOr<Launcher> PrepareUpsampleGrad(const Preparation& preparation) {
  const KernelSpec& spec = preparation.spec;
  return WithElement(FormatOf(spec.inputs[0].dtype),
                     [&]<typename T>(T) { return Choose<UpsampleGrad, UpsampleTwiceGrad, T>(spec, true); });
}

}  // namespace sluice::cuda

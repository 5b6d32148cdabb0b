#include "kernels/cuda/runtime/ops.h"
#include "kernels/shared/float_format.h"

namespace sluice::cuda {
namespace {

// A thread takes 128 bits if rows of `row_length` allow it.
template <template <typename> class Arguments, typename T>
Launcher LauncherOf(const KernelSpec& spec, const NearestGeometry& geometry, bool larger,
                    int64_t row_length) {
  const int lanes = LanesFor(spec, spec.inputs[0].dtype, row_length);
  const void* function = EntryAmong<Arguments<T>, 1, kWideElements<T>>(lanes);
  return [function, kernel = Arguments<T>{OperandsFor<T>(geometry, larger, lanes)}](
             CudaStream& stream, const KernelArgs& args) mutable {
    kernel.input = Operand<T>(args.inputs, 0);
    kernel.output = Operand<T>(args.outputs, 0);
    return LaunchFunction(function, &kernel, BlocksFor(kernel.packs), stream);
  };
}

template <template <typename> class General, template <typename> class Twice, typename T>
Launcher Choose(const KernelSpec& spec, bool gradient) {
  const NearestGeometry geometry = NearestGeometryOf(spec, gradient);
  if (!geometry.doubles())
    return LauncherOf<General, T>(spec, geometry, /*larger=*/!gradient, geometry.depth);
  return LauncherOf<Twice, T>(spec, geometry, /*larger=*/false,
                              geometry.depth == 1 ? geometry.x.sources : geometry.depth);
}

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

const KernelEntry kUpsampleEntry(ops::kUpsample, PrepareUpsample);
const KernelEntry kUpsampleGradEntry(ops::kUpsampleGrad, PrepareUpsampleGrad);

}  // namespace
}  // namespace sluice::cuda

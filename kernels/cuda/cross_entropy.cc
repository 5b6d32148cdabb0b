#include "kernels/cuda/ops.h"
#include "kernels/cuda/tiling.h"

namespace sluice::cuda {
namespace {

ClassParts PartsOf(const KernelSpec& spec) {
  const int64_t classes = spec.inputs[0].shape.back();
  const int64_t parts = spec.attrs.Int("parts");
  return {.teams = TeamForEachRow(spec.inputs[1].size() * parts, CeilDiv(classes, parts)),
          .classes = classes,
          .parts = parts,
          .start = spec.attrs.Int("start"),
          .format = FormatOf(spec.inputs[0].dtype)};
}

template <typename Arguments>
absl::Status LaunchOverParts(Arguments kernel, const KernelArgs& args, const CudaStream& stream) {
  kernel.of.logits = args.inputs[0];
  kernel.of.labels = Operand<int64_t>(args.inputs, 1);
  return LaunchFunction(EntryOf<Arguments, kWideLanes>(), &kernel, kernel.of.teams.blocks(), stream);
}

}  // namespace

absl::StatusOr<Launcher> PrepareClassSums(const Preparation& preparation) {
  return [parts = PartsOf(preparation.spec)](CudaStream& stream, const KernelArgs& args) {
    return LaunchOverParts(SumClasses{.of = parts,
                                      .top = Operand<float>(args.outputs, 0),
                                      .log_sum = Operand<float>(args.outputs, 1),
                                      .picked = Operand<float>(args.outputs, 2),
                                      .best = Operand<int64_t>(args.outputs, 3)},
                           args, stream);
  };
}

absl::StatusOr<Launcher> PrepareClassSumsGrad(const Preparation& preparation) {
  return [parts = PartsOf(preparation.spec)](CudaStream& stream, const KernelArgs& args) {
    return LaunchOverParts(SumClassesGradient{.of = parts,
                                              .top = Operand<float>(args.inputs, 2),
                                              .log_sum = Operand<float>(args.inputs, 3),
                                              .best = Operand<int64_t>(args.inputs, 4),
                                              .dtop = Operand<float>(args.inputs, 5),
                                              .dlog_sum = Operand<float>(args.inputs, 6),
                                              .dpicked = Operand<float>(args.inputs, 7),
                                              .dlogits = args.outputs[0]},
                           args, stream);
  };
}

}  // namespace sluice::cuda

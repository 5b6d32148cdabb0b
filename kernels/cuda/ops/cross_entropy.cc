#include "core/ops/cross_entropy.h"
#include "kernels/cuda/runtime/ops.h"
#include "kernels/cuda/tiling.h"

namespace sluice::cuda {
namespace {

struct PackedParts {
  ClassParts parts;
  int lanes = 1;
};

PackedParts PartsOf(const KernelSpec& spec) {
  const TensorType& logits = spec.inputs[0];
  const int64_t classes = logits.shape.back() - spec.attrs.As<ops::ClassSumsAttrs>().padding;
  const int64_t parts = spec.attrs.As<ops::ClassSumsAttrs>().parts;
  // Rows of any length will do, since the kernels find the packs in them.
  const int lanes = LanesFor(spec, logits.dtype, /*row_length=*/0);
  return {{.teams = TeamForEachRow(spec.inputs[1].size() * parts, CeilDiv(classes, parts * lanes)),
           .pitch = logits.shape.back(),
           .parts = DivisorOf(parts),
           .share = classes / parts,
           .longer = classes % parts,
           .start = spec.attrs.As<ops::ClassSumsAttrs>().start,
           .format = FormatOf(logits.dtype)},
          lanes};
}

template <typename Arguments>
absl::Status LaunchOverParts(const PackedParts& packed, Arguments kernel, const KernelArgs& args,
                             const CudaStream& stream) {
  kernel.of = packed.parts;
  kernel.of.logits = args.inputs[0];
  kernel.of.labels = Operand<int64_t>(args.inputs, 1);
  return LaunchLanes(packed.lanes, kernel, kernel.of.teams.blocks(), stream);
}

absl::StatusOr<Launcher> PrepareClassSums(const Preparation& preparation) {
  return [parts = PartsOf(preparation.spec)](CudaStream& stream, const KernelArgs& args) {
    return LaunchOverParts(parts,
                           SumClasses{.top = Operand<float>(args.outputs, 0),
                                      .log_sum = Operand<float>(args.outputs, 1),
                                      .picked = Operand<float>(args.outputs, 2),
                                      .best = Operand<int64_t>(args.outputs, 3)},
                           args, stream);
  };
}

absl::StatusOr<Launcher> PrepareClassSumsGrad(const Preparation& preparation) {
  return [parts = PartsOf(preparation.spec)](CudaStream& stream, const KernelArgs& args) {
    return LaunchOverParts(parts,
                           SumClassesGradient{.top = Operand<float>(args.inputs, 2),
                                              .log_sum = Operand<float>(args.inputs, 3),
                                              .best = Operand<int64_t>(args.inputs, 4),
                                              .dtop = Operand<float>(args.inputs, 5),
                                              .dlog_sum = Operand<float>(args.inputs, 6),
                                              .dpicked = Operand<float>(args.inputs, 7),
                                              .dlogits = args.outputs[0]},
                           args, stream);
  };
}

const KernelEntry kClassSumsEntry(ops::kClassSums, PrepareClassSums);
const KernelEntry kClassSumsGradEntry(ops::kClassSumsGrad, PrepareClassSumsGrad);

}  // namespace
}  // namespace sluice::cuda

#include "core/ops/norm.h"
#include "kernels/cuda/runtime/ops.h"
#include "kernels/cuda/tiling.h"

namespace sluice::cuda {
namespace {

const TensorType& NormedInput(const KernelSpec& spec) {
  return spec.inputs[spec.op == &ops::kRowNorm ? 0 : 1];
}

NormRows RowsOf(const KernelSpec& spec, const Teams& teams) {
  const TensorType& x = NormedInput(spec);
  return {.teams = teams,
          .norm = {x.shape.back(), static_cast<float>(spec.attrs.As<ops::RowNormAttrs>().eps),
                   spec.attrs.As<ops::RowNormAttrs>().centered},
          .format = FormatOf(x.dtype)};
}

int LanesOf(const KernelSpec& spec) {
  return LanesFor(spec, NormedInput(spec).dtype, spec.inputs[0].shape.back());
}

absl::StatusOr<Launcher> PrepareRowNorm(const Preparation& preparation) {
  const Shape& shape = preparation.spec.inputs[0].shape;
  const int lanes = LanesOf(preparation.spec);
  const Teams teams = TeamForEachRow(ElementCount({shape.begin(), shape.end() - 1}), shape.back() / lanes);
  NormalizeRows kernel{.rows = RowsOf(preparation.spec, teams),
                       .y_format = FormatOf(preparation.spec.outputs[0].dtype)};
  return [kernel, lanes](CudaStream& stream, const KernelArgs& args) mutable {
    NormRows& rows = kernel.rows;
    rows.x = args.inputs[0];
    rows.gamma = Operand<float>(args.inputs, 1);
    kernel.beta = Operand<float>(args.inputs, 2);
    kernel.y = args.outputs[0];
    return LaunchLanes(lanes, kernel, rows.teams.blocks(), stream);
  };
}

absl::StatusOr<Launcher> PrepareRowNormGrad(const Preparation& preparation) {
  const KernelSpec& spec = preparation.spec;
  const int lanes = LanesOf(spec);
  NormalizeRowsGradient kernel{.rows = RowsOf(spec, TeamsForNormGradient(spec, lanes)),
                               .dy_format = FormatOf(spec.inputs[0].dtype),
                               .copy_format = FormatOf(spec.outputs.back().dtype)};
  const Tiling tiling = TilePartials(kernel.rows.teams.blocks(), 2 * kernel.rows.norm.width);
  return [kernel, lanes, tiling](CudaStream& stream, const KernelArgs& args) mutable {
    NormRows& rows = kernel.rows;
    kernel.dy = args.inputs[0];
    rows.x = args.inputs[1];
    rows.gamma = Operand<float>(args.inputs, 2);
    kernel.term = Operand<float>(args.inputs, 3);
    kernel.dx = args.outputs[0];
    kernel.copy = Operand<char>(args.outputs, 3);
    kernel.partials = static_cast<float*>(args.workspace);
    RETURN_IF_ERROR(LaunchLanes(lanes, kernel, rows.teams.blocks(), stream));
    return Launch(SumPartials{tiling,
                              rows.norm.width,
                              kernel.partials,
                              {{Operand<float>(args.outputs, 1)}, {Operand<float>(args.outputs, 2)}}},
                  tiling.blocks(), stream);
  };
}

const KernelEntry kRowNormEntry(ops::kRowNorm, PrepareRowNorm);
const KernelEntry kRowNormGradEntry(ops::kRowNormGrad, PrepareRowNormGrad);

}  // namespace
}  // namespace sluice::cuda

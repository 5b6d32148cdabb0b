#include "kernels/cuda/ops.h"
#include "kernels/cuda/tiling.h"

namespace sluice::cuda {
namespace {

NormRows RowsOf(const KernelSpec& spec, const Teams& teams) {
  const TensorType& x = spec.inputs[0];
  return {
      .teams = teams,
      .norm = {x.shape.back(), static_cast<float>(spec.attrs.Float("eps")), spec.attrs.Int("centered") != 0},
      .format = FormatOf(x.dtype)};
}

}  // namespace

absl::StatusOr<Launcher> PrepareRowNorm(const Preparation& preparation) {
  const Shape& shape = preparation.spec.inputs[0].shape;
  const Teams teams = TeamForEachRow(ElementCount({shape.begin(), shape.end() - 1}), shape.back());
  return [kernel = NormalizeRows{RowsOf(preparation.spec, teams)}](CudaStream& stream,
                                                                   const KernelArgs& args) mutable {
    NormRows& rows = kernel.rows;
    rows.x = args.inputs[0];
    rows.gamma = Operand<float>(args.inputs, 1);
    kernel.beta = Operand<float>(args.inputs, 2);
    kernel.y = args.outputs[0];
    return LaunchLanes(LanesFor(rows.norm.width), kernel, rows.teams.blocks(), stream);
  };
}

absl::StatusOr<Launcher> PrepareRowNormGrad(const Preparation& preparation) {
  const KernelSpec& spec = preparation.spec;
  NormalizeRowsGradient kernel{RowsOf(spec, TeamsForNormGradient(spec))};
  const Tiling partials = TilePartials(kernel.rows.teams.count, kernel.rows.norm.width);
  return [kernel, partials](CudaStream& stream, const KernelArgs& args) mutable {
    NormRows& rows = kernel.rows;
    kernel.dy = args.inputs[0];
    rows.x = args.inputs[1];
    rows.gamma = Operand<float>(args.inputs, 2);
    kernel.dx = args.outputs[0];
    kernel.dgamma = static_cast<float*>(args.workspace);
    kernel.dbeta = kernel.dgamma + rows.teams.count * rows.norm.width;
    RETURN_IF_ERROR(LaunchLanes(LanesFor(rows.norm.width), kernel, rows.teams.blocks(), stream));
    RETURN_IF_ERROR(
        CombinePartials<Sum<float>>(partials, kernel.dgamma, Operand<float>(args.outputs, 1), stream));
    return CombinePartials<Sum<float>>(partials, kernel.dbeta, Operand<float>(args.outputs, 2), stream);
  };
}

}  // namespace sluice::cuda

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

int LanesOf(const KernelSpec& spec) {
  return LanesFor(spec, spec.inputs[0].dtype, spec.inputs[0].shape.back());
}

}  // namespace

absl::StatusOr<Launcher> PrepareRowNorm(const Preparation& preparation) {
  const Shape& shape = preparation.spec.inputs[0].shape;
  const int lanes = LanesOf(preparation.spec);
  const Teams teams = TeamForEachRow(ElementCount({shape.begin(), shape.end() - 1}), shape.back() / lanes);
  return [kernel = NormalizeRows{RowsOf(preparation.spec, teams)}, lanes](CudaStream& stream,
                                                                          const KernelArgs& args) mutable {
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
  NormalizeRowsGradient kernel{RowsOf(spec, TeamsForNormGradient(spec, lanes))};
  const Tiling tiling = TilePartials(kernel.rows.teams.blocks(), 2 * kernel.rows.norm.width);
  return [kernel, lanes, tiling](CudaStream& stream, const KernelArgs& args) mutable {
    NormRows& rows = kernel.rows;
    kernel.dy = args.inputs[0];
    rows.x = args.inputs[1];
    rows.gamma = Operand<float>(args.inputs, 2);
    kernel.dx = args.outputs[0];
    kernel.partials = static_cast<float*>(args.workspace);
    RETURN_IF_ERROR(LaunchLanes(lanes, kernel, rows.teams.blocks(), stream));
    return Launch(SumNormPartials{tiling, kernel.partials, Operand<float>(args.outputs, 1),
                                  Operand<float>(args.outputs, 2)},
                  tiling.blocks(), stream);
  };
}

}  // namespace sluice::cuda

// Groups are launched one after another. A rank of a data-parallel job has just one.
#include "core/ops/ops.h"
#include "kernels/cuda/runtime/ops.h"
#include "kernels/cuda/tiling.h"

namespace sluice::cuda {
namespace {

// A group, with the element type and the packs of the operands that are like x.
struct TypedGroup : SampleGroup {
  DType dtype = DType::kF32;
  int lanes = 1;
};

template <typename LaunchGroup>
Launcher ForEachGroup(const KernelSpec& spec, LaunchGroup launch) {
  const TensorType& x = spec.inputs[0];
  return [groups = GroupsOf(spec), dtype = x.dtype, lanes = LanesFor(spec, x.dtype, x.shape[1]), launch](
             CudaStream& stream, const KernelArgs& args) {
    for (const SampleGroup& group : groups)
      RETURN_IF_ERROR(launch(TypedGroup{group, dtype, lanes}, stream, args));
    return absl::OkStatus();
  };
}

// The group's part of an operand that is like x.
void* RowsOf(const TypedGroup& group, std::span<void* const> operands, size_t number) {
  return Operand<char>(operands, number, group.first_row * group.channels * SizeOf(group.dtype));
}

// The group's part of an operand of [G,2,C].
template <typename T>
T* SumsOf(const SampleGroup& group, std::span<void* const> operands, size_t number) {
  return Operand<T>(operands, number, group.index * 2 * group.channels);
}

GroupStatistics StatisticsOf(const SampleGroup& group, const KernelArgs& args, size_t moments, double eps) {
  return {SumsOf<double>(group, args.inputs, moments), group.channels, group.values, eps};
}

template <typename Arguments>
absl::Status LaunchTiles(const TypedGroup& group, const Arguments& kernel, const CudaStream& stream) {
  return LaunchLanes(group.lanes, kernel, kernel.tiling.blocks(), stream);
}

absl::StatusOr<Launcher> PrepareBatchMoments(const Preparation& preparation) {
  ASSIGN_OR_RETURN(unsigned* const arrived, ArrivalCounts(preparation));
  return ForEachGroup(preparation.spec,
                      [arrived](const TypedGroup& group, CudaStream& stream, const KernelArgs& args) {
                        const SumMoments kernel{.tiling = TileChannelSums(group, group.lanes),
                                                .meeting = {args.workspace, arrived},
                                                .format = FormatOf(group.dtype),
                                                .channels = group.channels,
                                                .x = RowsOf(group, args.inputs, 0),
                                                .moments = SumsOf<double>(group, args.outputs, 0)};
                        return LaunchTiles(group, kernel, stream);
                      });
}

absl::StatusOr<Launcher> PrepareBatchNorm(const Preparation& preparation) {
  const ops::BatchNormAttrs& attrs = preparation.spec.attrs.As<ops::BatchNormAttrs>();
  const double eps = attrs.eps;
  const auto total = static_cast<double>(attrs.total);
  const auto variance_total = static_cast<double>(attrs.variance_total);
  const bool relu = attrs.relu;
  return ForEachGroup(preparation.spec,
                      [=](const TypedGroup& group, CudaStream& stream, const KernelArgs& args) {
                        const Normalize kernel{.tiling = TileChannelMap(group, group.lanes),
                                               .format = FormatOf(group.dtype),
                                               .statistics = StatisticsOf(group, args, 1, eps),
                                               .samples = group.samples,
                                               .total = total,
                                               .variance_total = variance_total,
                                               .relu = relu,
                                               .first_group = group.index == 0,
                                               .x = RowsOf(group, args.inputs, 0),
                                               .gamma = Operand<float>(args.inputs, 2),
                                               .beta = Operand<float>(args.inputs, 3),
                                               .residual = RowsOf(group, args.inputs, 4),
                                               .y = RowsOf(group, args.outputs, 0),
                                               .mean_share = Operand<float>(args.outputs, 1),
                                               .variance_share = Operand<float>(args.outputs, 2)};
                        return LaunchTiles(group, kernel, stream);
                      });
}

absl::StatusOr<Launcher> PrepareBatchNormGradSums(const Preparation& preparation) {
  const double eps = preparation.spec.attrs.As<ops::BatchNormAttrs>().eps;
  const bool relu = preparation.spec.attrs.As<ops::BatchNormAttrs>().relu;
  ASSIGN_OR_RETURN(unsigned* const arrived, ArrivalCounts(preparation));
  return ForEachGroup(preparation.spec,
                      [=](const TypedGroup& group, CudaStream& stream, const KernelArgs& args) {
                        const SumGradients kernel{.tiling = TileChannelSums(group, group.lanes),
                                                  .meeting = {args.workspace, arrived},
                                                  .format = FormatOf(group.dtype),
                                                  .statistics = StatisticsOf(group, args, 2, eps),
                                                  .first_group = group.index == 0,
                                                  .dy = RowsOf(group, args.inputs, 0),
                                                  .x = RowsOf(group, args.inputs, 1),
                                                  .y = relu ? nullptr : RowsOf(group, args.inputs, 3),
                                                  .dy2 = relu ? nullptr : RowsOf(group, args.inputs, 4),
                                                  .gamma = relu ? Operand<float>(args.inputs, 3) : nullptr,
                                                  .beta = relu ? Operand<float>(args.inputs, 4) : nullptr,
                                                  .dz = RowsOf(group, args.outputs, 3),
                                                  .sums = SumsOf<float>(group, args.outputs, 0),
                                                  .dgamma = Operand<float>(args.outputs, 1),
                                                  .dbeta = Operand<float>(args.outputs, 2)};
                        return LaunchTiles(group, kernel, stream);
                      });
}

absl::StatusOr<Launcher> PrepareBatchNormGradInput(const Preparation& preparation) {
  const double eps = preparation.spec.attrs.As<ops::BatchNormAttrs>().eps;
  return ForEachGroup(preparation.spec,
                      [eps](const TypedGroup& group, CudaStream& stream, const KernelArgs& args) {
                        const NormalizeGradient kernel{.tiling = TileChannelMap(group, group.lanes),
                                                       .format = FormatOf(group.dtype),
                                                       .statistics = StatisticsOf(group, args, 2, eps),
                                                       .dz = RowsOf(group, args.inputs, 0),
                                                       .x = RowsOf(group, args.inputs, 1),
                                                       .gamma = Operand<float>(args.inputs, 3),
                                                       .beta = Operand<float>(args.inputs, 5),
                                                       .sums = SumsOf<float>(group, args.inputs, 4),
                                                       .dx = RowsOf(group, args.outputs, 0)};
                        return LaunchTiles(group, kernel, stream);
                      });
}

const KernelEntry kBatchMomentsEntry(ops::kBatchMoments, PrepareBatchMoments);
const KernelEntry kBatchNormEntry(ops::kBatchNorm, PrepareBatchNorm);
const KernelEntry kBatchNormGradSumsEntry(ops::kBatchNormGradSums, PrepareBatchNormGradSums);
const KernelEntry kBatchNormGradInputEntry(ops::kBatchNormGradInput, PrepareBatchNormGradInput);

}  // namespace
}  // namespace sluice::cuda

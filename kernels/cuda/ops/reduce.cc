#include "kernels/cuda/runtime/ops.h"
#include "kernels/cuda/tiling.h"

namespace sluice::cuda {
namespace {

// The input's offsets along the axes that are reduced, or along those that are kept.
absl::StatusOr<IndexMap> InputOffsets(const LoopNest& nest, bool reduced) {
  std::vector<int64_t> sizes;
  Strides strides;
  for (size_t loop = 0; loop < nest.sizes.size(); ++loop) {
    if ((nest.strides[1][loop] == 0) != reduced) continue;
    sizes.push_back(nest.sizes[loop]);
    strides.push_back(nest.strides[0][loop]);
  }
  return MakeIndexMap(sizes, strides);
}

// kWide lists the kernel's widths other than 1.
template <typename Combiner, int... kWide>
absl::StatusOr<Launcher> Prepare(const Preparation& preparation) {
  const KernelSpec& spec = preparation.spec;
  const TensorType& x = spec.inputs[0];
  const LoopNest elements = BroadcastLoops(x, {x, spec.outputs[0]});
  const int lanes =
      sizeof...(kWide) == 0 || x.size() == 0 ? 1 : LanesFor(spec, x.dtype, elements.sizes.back());
  const LoopNest packs = InPacks({elements}, lanes).loops;
  Reduce<Combiner> kernel{.tiling = TileReduction(spec, lanes)};
  ASSIGN_OR_RETURN(kernel.meeting.arrived, ArrivalCounts(preparation));
  ASSIGN_OR_RETURN(kernel.row_offset, InputOffsets(packs, /*reduced=*/true));
  ASSIGN_OR_RETURN(kernel.column_offset, InputOffsets(packs, /*reduced=*/false));
  return [kernel, function = EntryAmong<Reduce<Combiner>, 1, kWide...>(lanes)](
             CudaStream& stream, const KernelArgs& args) mutable {
    kernel.meeting.partials = args.workspace;
    kernel.input = Operand<typename Combiner::Value>(args.inputs, 0);
    kernel.output = Operand<typename Combiner::Value>(args.outputs, 0);
    return LaunchFunction(function, &kernel, kernel.tiling.blocks(), stream);
  };
}

absl::StatusOr<Launcher> PrepareReduceSum(const Preparation& preparation) {
  if (preparation.spec.inputs[0].dtype == DType::kI64) return Prepare<Sum<int64_t>>(preparation);
  return Prepare<Sum<float>, kWideLanes>(preparation);
}

absl::StatusOr<Launcher> PrepareReduceMax(const Preparation& preparation) {
  if (preparation.spec.inputs[0].dtype == DType::kI64) return Prepare<Max<int64_t>>(preparation);
  return Prepare<Max<float>, kWideLanes>(preparation);
}

const KernelEntry kReduceSumEntry(ops::kReduceSum, PrepareReduceSum);
const KernelEntry kReduceMaxEntry(ops::kReduceMax, PrepareReduceMax);

}  // namespace
}  // namespace sluice::cuda

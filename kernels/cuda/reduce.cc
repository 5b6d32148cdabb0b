#include "kernels/cuda/ops.h"
#include "kernels/cuda/tiling.h"

namespace sluice::cuda {
namespace {

// The input's offsets along the axes that are reduced, or along those that are kept.
absl::StatusOr<IndexMap> InputOffsets(const KernelSpec& spec, bool reduced) {
  const LoopNest nest = BroadcastLoops(spec.inputs[0], {spec.inputs[0], spec.outputs[0]});
  std::vector<int64_t> sizes;
  Strides strides;
  for (size_t loop = 0; loop < nest.sizes.size(); ++loop) {
    if ((nest.strides[1][loop] == 0) != reduced) continue;
    sizes.push_back(nest.sizes[loop]);
    strides.push_back(nest.strides[0][loop]);
  }
  return MakeIndexMap(sizes, strides);
}

template <typename Combiner>
absl::StatusOr<Launcher> Prepare(const KernelSpec& spec) {
  using Value = typename Combiner::Value;
  Reduce<Combiner> kernel{.tiling = TileReduction(spec)};
  ASSIGN_OR_RETURN(kernel.row_offset, InputOffsets(spec, /*reduced=*/true));
  ASSIGN_OR_RETURN(kernel.column_offset, InputOffsets(spec, /*reduced=*/false));
  const Tiling partials = TilePartials(kernel.tiling.chunks, kernel.tiling.columns);
  return [kernel, partials](CudaStream& stream, const KernelArgs& args) mutable {
    const bool chunked = kernel.tiling.chunks > 1;
    auto* output = Operand<Value>(args.outputs, 0);
    kernel.input = Operand<Value>(args.inputs, 0);
    kernel.output = chunked ? static_cast<Value*>(args.workspace) : output;
    RETURN_IF_ERROR(Launch(kernel, kernel.tiling.blocks(), stream));
    return chunked ? CombinePartials<Combiner>(partials, kernel.output, output, stream) : absl::OkStatus();
  };
}

template <template <typename> typename Combiner>
absl::StatusOr<Launcher> PrepareForType(const KernelSpec& spec) {
  const DType dtype = spec.inputs[0].dtype;
  if (dtype == DType::kF32) return Prepare<Combiner<float>>(spec);
  if (dtype == DType::kI64) return Prepare<Combiner<int64_t>>(spec);
  return Failed("no kernel reduces ", NameOf(dtype));
}

}  // namespace

absl::StatusOr<Launcher> PrepareReduceSum(const Preparation& preparation) {
  return PrepareForType<Sum>(preparation.spec);
}

absl::StatusOr<Launcher> PrepareReduceMax(const Preparation& preparation) {
  return PrepareForType<Max>(preparation.spec);
}

}  // namespace sluice::cuda

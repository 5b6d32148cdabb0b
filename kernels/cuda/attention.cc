#include <algorithm>

#include "kernels/cuda/fused_attention.h"
#include "kernels/cuda/ops.h"

namespace sluice::cuda {
namespace {

// The operands that attention and its gradient share, but for y and the log sums.
AttentionOperands Describe(const KernelSpec& spec) {
  const AttentionGeometry geometry = AttentionGeometryOf(spec);
  return {.geometry = geometry,
          .format = FormatOf(spec.inputs[0].dtype),
          .row_tiles = CeilDiv(geometry.queries, kAttentionTile),
          // Even with no columns there are log sums to make.
          .column_tiles = std::max<int64_t>(CeilDiv(geometry.size, kAttentionTile), 1),
          .q = {.strides = HeadStridesOf(spec.inputs[0])},
          .k = {.strides = HeadStridesOf(spec.inputs[1])},
          .v = {.strides = HeadStridesOf(spec.inputs[2])}};
}

void Bind(AttentionOperands& operands, const KernelArgs& args, std::span<void* const> results, size_t step) {
  operands.q.data = args.inputs[0];
  operands.k.data = args.inputs[1];
  operands.v.data = args.inputs[2];
  operands.y.data = results[0];
  operands.log_sums = Operand<float>(results, 1);
  operands.step = Operand<int64_t>(args.inputs, step);
}

int64_t BlocksOf(const AttentionOperands& operands) {
  return operands.geometry.samples * operands.geometry.heads * operands.row_tiles * operands.column_tiles;
}

}  // namespace

absl::StatusOr<Launcher> PrepareAttention(const Preparation& preparation) {
  ASSIGN_OR_RETURN(Launcher fused, PrepareFusedAttention(preparation));
  if (fused) return fused;
  Attend described{Describe(preparation.spec)};
  described.y.strides = HeadStridesOf(preparation.spec.outputs[0]);
  return [described](CudaStream& stream, const KernelArgs& args) {
    Attend operands = described;
    Bind(operands, args, args.outputs, /*step=*/3);
    return Launch(operands, BlocksOf(operands), stream);
  };
}

absl::StatusOr<Launcher> PrepareAttentionGrad(const Preparation& preparation) {
  ASSIGN_OR_RETURN(Launcher fused, PrepareFusedAttention(preparation));
  if (fused) return fused;
  const KernelSpec& spec = preparation.spec;
  AttentionGradOperands described{Describe(spec)};
  described.y.strides = HeadStridesOf(spec.inputs[3]);
  described.dy.strides = HeadStridesOf(spec.inputs[5]);
  described.dq.strides = HeadStridesOf(spec.outputs[0]);
  described.dk.strides = HeadStridesOf(spec.outputs[1]);
  described.dv.strides = HeadStridesOf(spec.outputs[2]);
  return [described, queries = spec.inputs[4].size()](CudaStream& stream, const KernelArgs& args) {
    AttentionGradOperands operands = described;
    Bind(operands, args, args.inputs.subspan(3), /*step=*/6);
    operands.dy.data = args.inputs[5];
    operands.dq.data = args.outputs[0];
    operands.dk.data = args.outputs[1];
    operands.dv.data = args.outputs[2];
    operands.means = static_cast<float*>(args.workspace);
    RETURN_IF_ERROR(Launch(AttentionMeans{operands}, BlocksFor(queries * kAttentionRowThreads), stream));
    RETURN_IF_ERROR(Launch(AttentionQueryGrad{operands}, BlocksOf(operands), stream));
    operands.row_tiles = CeilDiv(operands.geometry.keys, kAttentionTile);
    return Launch(AttentionKeyGrad{operands}, BlocksOf(operands), stream);
  };
}

}  // namespace sluice::cuda

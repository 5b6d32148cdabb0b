
#include "core/ops/attention.h"
#include "kernels/cuda/libraries/attention_places.h"
#include "kernels/cuda/libraries/fused_attention.h"
#include "kernels/cuda/runtime/ops.h"
#include "kernels/cuda/target.h"

namespace sluice::cuda {
namespace {

int64_t BlocksOf(const AttentionOperands& operands) {
  return operands.geometry.samples * operands.geometry.heads * operands.row_tiles * operands.column_tiles;
}

absl::Status LaunchFewQueries(const FewQueriesOperands& operands, CudaStream& stream) {
  const AttentionGeometry& geometry = operands.geometry;
  const int64_t rows = geometry.samples * geometry.heads * geometry.queries;
  RETURN_IF_ERROR(Launch(AttendFew{operands}, BlocksFor(rows * operands.splits * kWarpThreads), stream));
  return Launch(MergeAttentionShares{operands}, BlocksFor(rows * geometry.size), stream);
}

absl::StatusOr<Launcher> PrepareAttention(const Preparation& preparation) {
  ASSIGN_OR_RETURN(Launcher fused, PrepareFusedAttention(preparation));
  if (fused) return fused;
  const AttentionPlaces places(preparation.spec);
  if (const int64_t splits = FewQueriesSplits(places.spec()); splits > 0) {
    return [places, splits](CudaStream& stream, const KernelArgs& args) {
      return LaunchFewQueries({OperandsOf(places, args), splits, static_cast<float*>(args.workspace)},
                              stream);
    };
  }
  return [places](CudaStream& stream, const KernelArgs& args) {
    const Attend operands{OperandsOf(places, args)};
    return Launch(operands, BlocksOf(operands), stream);
  };
}

absl::StatusOr<Launcher> PrepareAttentionGrad(const Preparation& preparation) {
  ASSIGN_OR_RETURN(Launcher fused, PrepareFusedAttention(preparation));
  if (fused) return fused;
  return [places = AttentionPlaces(preparation.spec)](CudaStream& stream, const KernelArgs& args) {
    AttentionGradOperands operands{OperandsOf(places, args)};
    operands.dy = HeadsAt(args.inputs, places.Input(AttentionPlaces::kResultGradient));
    operands.dq = HeadsAt(args.outputs, places.Output(0));
    operands.dk = HeadsAt(args.outputs, places.Output(1));
    operands.dv = HeadsAt(args.outputs, places.Output(2));
    operands.means = static_cast<float*>(args.workspace);
    const int64_t queries = places.spec().inputs[AttentionPlaces::kLogSums].size();
    RETURN_IF_ERROR(Launch(AttentionMeans{operands}, BlocksFor(queries * kAttentionRowThreads), stream));
    RETURN_IF_ERROR(Launch(AttentionQueryGrad{operands}, BlocksOf(operands), stream));
    operands.row_tiles = CeilDiv(operands.geometry.keys, kAttentionTile);
    return Launch(AttentionKeyGrad{operands}, BlocksOf(operands) / operands.geometry.group, stream);
  };
}

const KernelEntry kAttentionEntry(ops::kAttention, PrepareAttention);
const KernelEntry kAttentionGradEntry(ops::kAttentionGrad, PrepareAttentionGrad);

}  // namespace
}  // namespace sluice::cuda

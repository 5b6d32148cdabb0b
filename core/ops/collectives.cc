#include "core/ops/rules.h"

namespace sluice::ops {
namespace {

absl::StatusOr<Types> LikeInputs(const KernelSpec& spec) {
  Types outputs;
  for (const TensorType& input : spec.inputs) outputs.push_back({input.dtype, input.shape});
  return outputs;
}

void KeepLayouts(KernelSpec& spec, const Target& /*target*/) { spec.outputs = spec.inputs; }

}  // namespace

const OpDef kReshard{.name = "reshard",
                     .kind = OpKind::kReshard,
                     .infer = LikeInputs,
                     .gradient = [](Graph&, const GradientRequest& request) { return request.output_grads; }};
const OpDef kAllReduce{
    .name = "all_reduce", .kind = OpKind::kCollective, .infer = LikeInputs, .layouts = KeepLayouts};

ValueId Pin(Graph& graph, ValueId x, const Sharding& sharding) {
  const ValueId pinned = graph.Add(kReshard, {x});
  if (pinned != kNoValue) graph.info(pinned).sharding = sharding;
  return pinned;
}

}  // namespace sluice::ops

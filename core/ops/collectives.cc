#include "core/ops/collectives.h"

#include "core/ops/rules.h"

namespace sluice::ops {
namespace {

absl::StatusOr<Types> LikeInputs(const KernelSpec& spec) {
  Types outputs;
  for (const TensorType& input : spec.inputs) outputs.push_back({input.dtype, input.shape});
  return outputs;
}

void KeepLayouts(KernelSpec& spec, const Target& /*target*/) { spec.outputs = spec.inputs; }

ValueIds PinGradient(Graph& graph, const GradientRequest& request) {
  const std::optional<Pinning> pinning = PinningOf(request.node);
  if (!pinning || !pinning->gradient) return request.output_grads;
  return {Pin(graph, request.output_grads[0], {pinning->mesh_axis, *pinning->gradient})};
}

Signatures KeepPlacement(const KernelSpec& spec, const Parts& /*parts*/) {
  Signatures signatures{{{kPartial}, {kPartial}}};
  for (int64_t dim = 0; dim < spec.inputs[0].rank(); ++dim)
    signatures.push_back({{Placement::Split(dim)}, {Placement::Split(dim)}});
  return signatures;
}

template <bool kWhole>
absl::StatusOr<Types> InferCut(const KernelSpec& spec) {
  Types outputs = *LikeInputs(spec);
  const CollectiveAttrs& attrs = spec.attrs.As<CollectiveAttrs>();
  for (size_t i = 0; i < outputs.size(); ++i) {
    const int64_t blocks = attrs.blocks[i];
    const int64_t unit = attrs.units[i];
    const int64_t own = ShareOf(blocks, attrs.group.parts, attrs.group.index).size;
    int64_t& size = outputs[i].shape[attrs.axes[i]];
    if (size != (kWhole ? own : blocks) * unit)
      return Failed(spec.op->name, " cannot take ", ToString(spec.inputs[i]), " for ", blocks, " blocks of ",
                    unit);
    size = (kWhole ? blocks : own) * unit;
  }
  return outputs;
}

// The other axes keep their order.
void CutOutermost(KernelSpec& spec, const Target& /*target*/) {
  for (size_t i = 0; i < spec.inputs.size(); ++i) {
    std::vector<int64_t> order = spec.inputs[i].layout.Order(spec.inputs[i].shape.size());
    const int64_t axis = spec.attrs.As<CollectiveAttrs>().axes[i];
    std::erase(order, axis);
    order.insert(order.begin(), axis);
    spec.inputs[i].layout = spec.outputs[i].layout = Layout(order);
  }
}

absl::StatusOr<Types> InferExchange(const KernelSpec& spec) {
  const ExchangeAttrs& attrs = spec.attrs.As<ExchangeAttrs>();
  const Shape& sizes = attrs.shapes;
  const int64_t count = std::ssize(attrs.from);
  Types outputs;
  for (int64_t i = 0; i < count; ++i) {
    const int64_t rank = std::ssize(sizes) / count;
    const auto first = sizes.begin() + i * rank;
    outputs.push_back({attrs.dtype, {first, first + rank}});
  }
  return outputs;
}

}  // namespace

const OpDef kPin{.name = "pin",
                 .attrs = &kAttrsType<Pinning>,
                 .kind = OpKind::kReshard,
                 .precision = PrecisionClass::kAny,
                 .infer = LikeInputs,
                 .gradient = PinGradient,
                 .signatures = KeepPlacement};
const OpDef kOnStage{.name = "on_stage",
                     .attrs = &kAttrsType<StageAttrs>,
                     .kind = OpKind::kReshard,
                     .precision = PrecisionClass::kAny,
                     .infer = LikeInputs};
const OpDef kReshard{
    .name = "reshard", .attrs = &kAttrsType<ReshardAttrs>, .kind = OpKind::kReshard, .infer = LikeInputs};
const OpDef kTransfer{.name = "transfer",
                      .attrs = &kAttrsType<TransferAttrs>,
                      .kind = OpKind::kReshard,
                      .infer = LikeInputs,
                      .signatures = KeepPlacement};

const OpDef kAllReduce{.name = "all_reduce",
                       .attrs = &kAttrsType<CollectiveAttrs>,
                       .kind = OpKind::kCollective,
                       .infer = LikeInputs,
                       .layouts = KeepLayouts};
const OpDef kAllGather{.name = "all_gather",
                       .attrs = &kAttrsType<CollectiveAttrs>,
                       .kind = OpKind::kCollective,
                       .infer = InferCut<true>,
                       .layouts = CutOutermost};
const OpDef kReduceScatter{.name = "reduce_scatter",
                           .attrs = &kAttrsType<CollectiveAttrs>,
                           .kind = OpKind::kCollective,
                           .infer = InferCut<false>,
                           .layouts = CutOutermost};
const OpDef kExchange{.name = "exchange",
                      .attrs = &kAttrsType<ExchangeAttrs>,
                      .kind = OpKind::kCollective,
                      .infer = InferExchange};

ValueId Pin(Graph& graph, ValueId x, const Pinning& pinning) { return graph.Add(kPin, {x}, pinning); }

std::optional<Pinning> PinningOf(const Node& node) {
  if (node.op != &kPin) return std::nullopt;
  return node.attrs.As<Pinning>();
}

}  // namespace sluice::ops

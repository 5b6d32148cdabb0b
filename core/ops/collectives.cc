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

Shape Encode(Placement placement) {
  return {static_cast<int64_t>(placement.kind), placement.dim, placement.groups, placement.unit};
}

Placement Decode(const Shape& fields) {
  return {static_cast<Placement::Kind>(fields[0]), fields[1], fields[2], fields[3]};
}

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
  for (size_t i = 0; i < outputs.size(); ++i) {
    const int64_t blocks = spec.attrs.Ints("blocks")[i];
    const int64_t unit = spec.attrs.Ints("units")[i];
    const int64_t own = ShareOf(blocks, spec.attrs.Int("parts"), spec.attrs.Int("index")).size;
    int64_t& size = outputs[i].shape[spec.attrs.Ints("axes")[i]];
    if (size != (kWhole ? own : blocks) * unit)
      return Failed(spec.op, " cannot take ", ToString(spec.inputs[i]), " for ", blocks, " blocks of ", unit);
    size = (kWhole ? blocks : own) * unit;
  }
  return outputs;
}

// The other axes keep their order.
void CutOutermost(KernelSpec& spec, const Target& /*target*/) {
  for (size_t i = 0; i < spec.inputs.size(); ++i) {
    std::vector<int64_t> order = spec.inputs[i].layout.Order(spec.inputs[i].shape.size());
    const int64_t axis = spec.attrs.Ints("axes")[i];
    std::erase(order, axis);
    order.insert(order.begin(), axis);
    spec.inputs[i].layout = spec.outputs[i].layout = Layout(order);
  }
}

absl::StatusOr<Types> InferExchange(const KernelSpec& spec) {
  const Shape& sizes = spec.attrs.Ints("shapes");
  const int64_t count = std::ssize(spec.attrs.Ints("from"));
  Types outputs;
  for (int64_t i = 0; i < count; ++i) {
    const int64_t rank = std::ssize(sizes) / count;
    const auto first = sizes.begin() + i * rank;
    outputs.push_back({static_cast<DType>(spec.attrs.Int("dtype")), {first, first + rank}});
  }
  return outputs;
}

}  // namespace

const OpDef kPin{.name = "pin",
                 .kind = OpKind::kReshard,
                 .precision = PrecisionClass::kAny,
                 .infer = LikeInputs,
                 .gradient = PinGradient,
                 .signatures = KeepPlacement};
const OpDef kOnStage{
    .name = "on_stage", .kind = OpKind::kReshard, .precision = PrecisionClass::kAny, .infer = LikeInputs};
const OpDef kReshard{.name = "reshard", .kind = OpKind::kReshard, .infer = LikeInputs};
const OpDef kTransfer{
    .name = "transfer", .kind = OpKind::kReshard, .infer = LikeInputs, .signatures = KeepPlacement};

const OpDef kAllReduce{
    .name = "all_reduce", .kind = OpKind::kCollective, .infer = LikeInputs, .layouts = KeepLayouts};
const OpDef kAllGather{
    .name = "all_gather", .kind = OpKind::kCollective, .infer = InferCut<true>, .layouts = CutOutermost};
const OpDef kReduceScatter{
    .name = "reduce_scatter", .kind = OpKind::kCollective, .infer = InferCut<false>, .layouts = CutOutermost};
const OpDef kExchange{.name = "exchange", .kind = OpKind::kCollective, .infer = InferExchange};

ValueId Pin(Graph& graph, ValueId x, const Pinning& pinning) {
  Attrs attrs{{"mesh_axis", static_cast<int64_t>(pinning.mesh_axis)}, {"value", Encode(pinning.value)}};
  if (pinning.gradient) attrs.Set("gradient", Encode(*pinning.gradient));
  return graph.Add(kPin, {x}, attrs);
}

std::optional<Pinning> PinningOf(const Node& node) {
  if (node.op != &kPin) return std::nullopt;
  Pinning pinning{static_cast<size_t>(node.attrs.Int("mesh_axis")), Decode(node.attrs.Ints("value"))};
  if (node.attrs.Has("gradient")) pinning.gradient = Decode(node.attrs.Ints("gradient"));
  return pinning;
}

}  // namespace sluice::ops

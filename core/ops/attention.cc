#include "core/ops/attention.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/ops/rules.h"

namespace sluice::ops {
namespace {

constexpr size_t kFloatInputs = 3;

// In which joining the heads is a view.
Layout JoinedHeads() { return Layout({0, 2, 1, 3}); }

absl::Status CheckMasks(const KernelSpec& spec) {
  const AttentionAttrs& attrs = spec.attrs.As<AttentionAttrs>();
  if (attrs.window.value_or(1) < 1)
    return Invalid("Attention window is ", attrs.window.value_or(1), ", but must be at least 1");
  if (!attrs.causal && (attrs.window || attrs.offsets))
    return Invalid("Attention with ", attrs.window ? "a window" : "offsets", " must be causal");
  const auto check = [&](std::string_view name, size_t number, std::string_view axes, const Shape& shape) {
    if (number == AttentionExtras::kAbsent) return absl::OkStatus();
    const TensorType& type = spec.inputs[number];
    if (type.dtype == DType::kI64 && type.shape == shape) return absl::OkStatus();
    return Invalid("Attention ", name, " are ", ToString(type), ", but must be integers ", axes, " = ",
                   ToString(shape));
  };
  const AttentionExtras extras = AttentionExtrasOf(spec);
  const Shape& q = spec.inputs[0].shape;
  RETURN_IF_ERROR(check("query_segments", extras.query_segments, "[batch,queries]", {q[0], q[2]}));
  RETURN_IF_ERROR(
      check("key_segments", extras.key_segments, "[batch,keys]", {q[0], spec.inputs[1].shape[2]}));
  return check("offsets", extras.offsets, "[batch]", {q[0]});
}

absl::StatusOr<Types> InferAttention(const KernelSpec& given) {
  const KernelSpec spec = Unstacked(given);
  const TensorType& q = spec.inputs[0];
  const TensorType& k = spec.inputs[1];
  const TensorType& v = spec.inputs[2];
  RETURN_IF_ERROR(CheckFloatType("Attention query", q));
  const auto broken = [&](std::string_view rule) {
    return Invalid("Attention query ", ToString(q), ", key ", ToString(k), " and value ", ToString(v),
                   " must ", rule);
  };
  if (k.dtype != q.dtype || v.dtype != q.dtype) return broken("have one type");
  if (q.rank() != 4 || k.rank() != 4 || v.shape != k.shape ||
      k.shape != Shape{q.shape[0], k.shape[1], k.shape[2], q.shape[3]}) {
    return broken("be [batch,heads,queries,size], and twice [batch,key heads,keys,size]");
  }
  if (k.shape[1] != q.shape[1] && (std::min(q.shape[1], k.shape[1]) == 0 || q.shape[1] % k.shape[1] != 0))
    return broken("have the same number of query heads for each key head");
  RETURN_IF_ERROR(CheckMasks(spec));
  if (const double scale = spec.attrs.As<AttentionAttrs>().scale; !std::isfinite(static_cast<float>(scale)))
    return Invalid("Attention scale is ", scale, ", but must be a finite f32");
  if (const double rate = spec.attrs.As<AttentionAttrs>().dropout; std::isnan(rate) || rate < 0 || rate > 1)
    return Invalid("Attention dropout is ", rate, ", but must be from 0 to 1");
  return Types{{q.dtype, q.shape}, {DType::kF32, {q.shape[0], q.shape[1], q.shape[2]}}};
}

absl::StatusOr<Types> InferAttentionGrad(const KernelSpec& spec) {
  Types grads;
  for (size_t i = 0; i < (spec.attrs.As<AttentionAttrs>().stacked ? 1 : 3); ++i)
    grads.push_back({spec.inputs[i].dtype, spec.inputs[i].shape});
  return grads;
}

ValueIds AttentionGradient(Graph& graph, const GradientRequest& request) {
  const Node& node = request.node;
  ValueIds operands = node.inputs;
  operands.insert(operands.begin() + kFloatInputs,
                  {node.outputs[0], node.outputs[1], request.output_grads[0]});
  ValueIds grads = graph.Add(kAttentionGrad, operands, node.attrs, 3);
  grads.resize(node.inputs.size());
  for (size_t i = 0; i < grads.size(); ++i) {
    if (i >= kFloatInputs || !request.wanted[i]) grads[i] = kNoValue;
  }
  return grads;
}

// A rank has all the query heads of its key heads.
Signatures SplitSamplesOrHeads(const KernelSpec& spec, const Parts& parts) {
  Signatures signatures = SplitSamplesOrChannels(spec, parts);
  Signature& samples = signatures[0];
  Signature& heads = signatures[1];
  const int64_t key_heads = spec.inputs[1].shape[1];
  const auto split_heads = [&](const TensorType& type) {
    if (type.dtype == DType::kI64) return kBroadcast;
    return Placement{
        .kind = Placement::Kind::kSplit, .dim = 1, .unit = key_heads > 0 ? type.shape[1] / key_heads : 1};
  };
  std::ranges::transform(spec.inputs, heads.inputs.begin(), split_heads);
  std::ranges::transform(spec.outputs, heads.outputs.begin(), split_heads);
  if (spec.inputs.back().rank() == 0) samples.inputs.back() = kBroadcast;
  return signatures;
}

void LocalizeAttention(Attrs& attrs, const std::vector<Box>& inputs, const std::vector<Box>& /*outputs*/) {
  AttentionAttrs& own = attrs.As<AttentionAttrs>();
  own.first_sample += inputs[0].starts[0];
  own.first_head += inputs[0].starts[1];
}

// Output i is laid out as input i.
void AttentionLayouts(KernelSpec& spec, const Target& /*target*/) {
  for (TensorType& input : spec.inputs) {
    if (input.rank() != 4) {
      input.layout = Layout();
    } else if (input.layout.Order(4).back() != 3) {
      input.layout = JoinedHeads();
    }
  }
  const Types inputs = Unstacked(spec).inputs;
  for (size_t i = 0; i < spec.outputs.size(); ++i)
    spec.outputs[i].layout = spec.outputs[i].rank() == 4 ? inputs[i].layout : Layout();
}

// Each product has a term for each element of each pair of a query and a key that it sees.
template <int kProducts>
double AttentionFlops(const KernelSpec& given) {
  const KernelSpec spec = Unstacked(given);
  const Shape& q = spec.inputs[0].shape;
  const AttentionAttrs& attrs = spec.attrs.As<AttentionAttrs>();
  const int64_t keys = spec.inputs[1].shape[2];
  const auto causal_pairs = [&](int64_t queries) {
    const auto side = static_cast<double>(std::min({queries, keys, attrs.window.value_or(keys)}));
    return static_cast<double>(queries) * side - side * (side - 1) / 2;
  };
  // Offsets and segments are not known yet, so this is the most that they allow.
  const int64_t first = attrs.offsets ? std::max<int64_t>(keys - q[2], 0) : 0;
  const double pairs = attrs.causal ? causal_pairs(first + q[2]) - causal_pairs(first)
                                    : static_cast<double>(q[2]) * static_cast<double>(keys);
  return 2 * kProducts * pairs * static_cast<double>(q[0] * q[1] * q[3]);
}

}  // namespace

const OpDef kAttention{.name = "attention",
                       .attrs = &kAttrsType<AttentionAttrs>,
                       .precision = PrecisionClass::kLow,
                       .infer = InferAttention,
                       .gradient = AttentionGradient,
                       .signatures = SplitSamplesOrHeads,
                       .cuts = Cuts::kContiguous,
                       .localize = LocalizeAttention,
                       .layouts = AttentionLayouts,
                       .flops = AttentionFlops<2>};
const OpDef kAttentionGrad{.name = "attention_grad",
                           .attrs = &kAttrsType<AttentionAttrs>,
                           .infer = InferAttentionGrad,
                           .signatures = SplitSamplesOrHeads,
                           .cuts = Cuts::kContiguous,
                           .localize = LocalizeAttention,
                           .layouts = AttentionLayouts,
                           .flops = AttentionFlops<5>};

AttentionExtras AttentionExtrasOf(const KernelSpec& spec) {
  const AttentionAttrs& attrs = spec.attrs.As<AttentionAttrs>();
  size_t next = (attrs.stacked ? 1 : kFloatInputs) + (spec.op == &kAttentionGrad ? 3 : 0);
  AttentionExtras extras;
  if (attrs.segments) {
    extras.query_segments = next++;
    extras.key_segments = next++;
  }
  if (attrs.offsets) extras.offsets = next++;
  if (next < spec.inputs.size()) extras.step = next;
  return extras;
}

KernelSpec Unstacked(KernelSpec spec) {
  if (!std::exchange(spec.attrs.As<AttentionAttrs>().stacked, false)) return spec;
  const Shape& stack = spec.inputs[0].shape;
  const TensorType part{spec.inputs[0].dtype, {stack[0], stack[3], stack[1], stack[4]}, JoinedHeads()};
  spec.inputs[0] = part;
  spec.inputs.insert(spec.inputs.begin(), 2, part);
  if (spec.op == &kAttentionGrad) spec.outputs.assign(3, part);
  return spec;
}

ValueId Attention(Graph& graph, ValueId q, ValueId k, ValueId v, const AttentionOptions& options) {
  const Shape shape = graph.shape(q);
  const bool drops = options.dropout != 0;
  const bool segments = options.query_segments != kNoValue;
  if (segments != (options.key_segments != kNoValue)) {
    graph.Fail(Invalid("Attention has only ", segments ? "query" : "key",
                       "_segments, but needs query_segments and key_segments together"));
  }
  ValueIds operands{q, k, v};
  for (const ValueId extra : {options.query_segments, options.key_segments, options.offsets}) {
    // Floats are left for the shape rule to refuse.
    if (extra != kNoValue)
      operands.push_back(IsFloat(graph.type(extra).dtype) ? extra : Convert(graph, extra, DType::kI64));
  }
  if (drops && options.step != kNoValue) operands.push_back(options.step);
  return graph.Add(kAttention, operands,
                   AttentionAttrs{.scale = options.scale,
                                  .causal = options.causal,
                                  .dropout = options.dropout,
                                  .key = drops ? options.key : 0,
                                  .all_heads = shape.size() > 1 ? shape[1] : 0,
                                  .window = options.window,
                                  .segments = segments,
                                  .offsets = options.offsets != kNoValue},
                   2)[0];
}

}  // namespace sluice::ops

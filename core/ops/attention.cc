#include "core/ops/attention.h"

#include <algorithm>
#include <cmath>

#include <utility>
#include "core/ops/rules.h"

namespace sluice::ops {
namespace {

constexpr size_t kStepInput = 3;

// In which joining the heads is a view.
Layout JoinedHeads() { return Layout({0, 2, 1, 3}); }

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
      k.shape != Shape{q.shape[0], q.shape[1], k.shape[2], q.shape[3]}) {
    return broken("be [batch,heads,queries,size], and twice [batch,heads,keys,size]");
  }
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
  operands.insert(operands.begin() + kStepInput, {node.outputs[0], node.outputs[1], request.output_grads[0]});
  ValueIds grads = graph.Add(kAttentionGrad, operands, node.attrs, 3);
  grads.resize(node.inputs.size());
  for (size_t i = 0; i < grads.size(); ++i) {
    if (i == kStepInput || !request.wanted[i]) grads[i] = kNoValue;
  }
  return grads;
}

Signatures SplitSamplesOrHeads(const KernelSpec& spec, const Parts& parts) {
  Signatures signatures = SplitSamplesOrChannels(spec, parts);
  if (spec.inputs.back().rank() == 0) {
    for (Signature& signature : signatures) signature.inputs.back() = kBroadcast;
  }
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
  const auto queries = static_cast<double>(q[2]);
  const auto keys = static_cast<double>(spec.inputs[1].shape[2]);
  const double side = std::min(queries, keys);
  const double pairs =
      spec.attrs.As<AttentionAttrs>().causal ? queries * side - side * (side - 1) / 2 : queries * keys;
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
  ValueIds operands{q, k, v};
  if (drops && options.step != kNoValue) operands.push_back(options.step);
  return graph.Add(kAttention, operands,
                   AttentionAttrs{.scale = options.scale,
                                  .causal = options.causal,
                                  .dropout = options.dropout,
                                  .key = drops ? options.key : 0,
                                  .all_heads = shape.size() > 1 ? shape[1] : 0},
                   2)[0];
}

}  // namespace sluice::ops

#include "core/ops/head.h"

#include "core/ops/rules.h"

namespace sluice::ops {
namespace {

int64_t ClassAxisOf(const Attrs& attrs) { return attrs.As<HeadAttrs>().classes_first ? 0 : 1; }
int64_t LogitCount(const KernelSpec& spec) {
  return spec.inputs[0].shape[0] * spec.inputs[1].shape[ClassAxisOf(spec.attrs)];
}

// Only the compiler makes the op, from a product and sums that have been checked.
absl::StatusOr<Types> InferHead(const KernelSpec& spec) {
  const HeadAttrs& attrs = spec.attrs.As<HeadAttrs>();
  const Shape sums{spec.inputs[0].shape[0], attrs.sums.parts};
  Types outputs{{DType::kF32, sums}, {DType::kF32, sums}, {DType::kF32, sums}, {DType::kI64, sums}};
  for (const auto& [wanted, input] : {std::pair{attrs.dx, 0}, {attrs.dw, 1}, {attrs.dbias, 3}}) {
    if (wanted) outputs.push_back({DType::kF32, spec.inputs[input].shape});
  }
  return outputs;
}

ValueIds HeadGradient(Graph& graph, const GradientRequest& request) {
  const Node& node = request.node;
  HeadAttrs attrs = node.attrs.As<HeadAttrs>();
  attrs.dx = request.wanted[0];
  attrs.dw = request.wanted[1];
  attrs.dbias = attrs.bias && request.wanted[3];
  ValueIds operands = node.inputs;
  for (size_t i = 0; i < kHeadSumGradients; ++i) {
    const ValueId grad = request.output_grads[i];
    operands.push_back(grad != kNoValue ? grad : Fill(graph, graph.shape(node.outputs[i]), DType::kF32, 0));
  }
  const ValueIds outputs =
      graph.Add(kHead, operands, attrs, kHeadSums + std::ranges::count(request.wanted, true));
  ValueIds grads;
  for (size_t next = kHeadSums; const bool wanted : request.wanted)
    grads.push_back(wanted ? outputs[next++] : kNoValue);
  return grads;
}

Signatures HeadShardings(const KernelSpec& spec, const Parts& parts) {
  const HeadAttrs& attrs = spec.attrs.As<HeadAttrs>();
  const auto signature = [&](Placement rows, Placement w, Placement bias, Placement sums) {
    Signature all{{rows, w, rows}, {kHeadSums, sums}};
    if (attrs.bias) all.inputs.push_back(bias);
    all.inputs.resize(spec.inputs.size(), sums);
    for (const auto& [wanted, input] : {std::pair{attrs.dx, rows}, {attrs.dw, w}, {attrs.dbias, bias}}) {
      if (wanted) all.outputs.push_back(input.split() ? input : kPartial);
    }
    return all;
  };
  Signatures signatures{signature(kSplitBatch, kBroadcast, kBroadcast, kSplitBatch)};
  const int64_t axis = ClassAxisOf(spec.attrs);
  if (parts.back() == attrs.sums.parts && spec.inputs[1].shape[axis] > parts.back())
    signatures.push_back(signature(kBroadcast, Placement::Split(axis), Placement::Split(0), kSplitChannels));
  return signatures;
}

void LocalizeHead(Attrs& attrs, const std::vector<Box>& inputs, const std::vector<Box>& outputs) {
  const auto& [starts, shape, whole] = inputs[1];
  const int64_t axis = ClassAxisOf(attrs);
  kClassSums.localize(attrs, {{{starts[axis]}, {shape[axis]}, {whole[axis]}}}, outputs);
}

// With no row left out.
double HeadFlops(const KernelSpec& spec) {
  const HeadAttrs& attrs = spec.attrs.As<HeadAttrs>();
  const int64_t products = 1 + int{attrs.dx} + int{attrs.dw};
  return static_cast<double>(2 * products * spec.inputs[0].shape[1]) * static_cast<double>(LogitCount(spec));
}

}  // namespace

const OpDef kHead{.name = "head",
                  .attrs = &kAttrsType<HeadAttrs>,
                  .precision = PrecisionClass::kLow,
                  .infer = InferHead,
                  .gradient = HeadGradient,
                  .signatures = HeadShardings,
                  .localize = LocalizeHead,
                  .flops = HeadFlops};

int64_t LogitsTraffic(const KernelSpec& spec) {
  const auto* attrs = spec.attrs.Find<HeadAttrs>();
  if (attrs == nullptr) return 0;
  const int passes = (attrs->differentiates() ? 4 : 2) + int{attrs->dx} + int{attrs->dw} + int{attrs->dbias};
  return passes * LogitCount(spec) * SizeOf(spec.inputs[0].dtype);
}

}  // namespace sluice::ops

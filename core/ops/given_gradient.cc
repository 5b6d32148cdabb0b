#include "core/ops/given_gradient.h"

#include <algorithm>
#include <map>

#include "core/ops/collectives.h"
#include "core/ops/rules.h"

namespace sluice::ops {
namespace {

Signatures AsPin(const KernelSpec& spec, const Parts& parts) { return kPin.signatures(spec, parts); }

ValueIds PassOn(Graph& /*graph*/, const GradientRequest& request) { return request.output_grads; }

// Mixed precision may have narrowed the operands since the gradient was recorded, hence the conversions.
ValueIds Replay(Graph& graph, const GradientRequest& request) {
  const ValueIds& operands = request.node.inputs;
  const GivenGradient& given = graph.given_gradients[request.node.attrs.As<MarkAttrs>().op];
  std::map<ValueId, ValueId> copies;
  for (size_t i = 0; i < given.arguments.size(); ++i) {
    const ValueId actual = i == 0 ? request.output_grads[0] : operands[i - 1];
    copies[given.arguments[i]] = Convert(graph, actual, graph.type(given.arguments[i]).dtype);
  }
  for (const GraphConstant& constant : given.constants)
    copies[constant.value] = graph.AddConstant(constant.tensor);
  for (const Node& node : given.nodes) {
    ValueIds inputs = node.inputs;
    for (ValueId& input : inputs) input = copies.at(input);
    const ValueIds outputs = graph.Add(*node.op, inputs, node.attrs, node.outputs.size());
    for (size_t i = 0; i < outputs.size(); ++i) copies[node.outputs[i]] = outputs[i];
  }
  for (const ValueId verdicts : given.verdicts) {
    ValueId& worst = std::ranges::find(graph.outputs, kIndexVerdict, &GraphOutput::name)->value;
    worst = Map(graph, ScalarOp::kMax, {worst, Reduce(graph, kReduceMax, copies.at(verdicts), {0})});
  }
  ValueIds grads(operands.size(), kNoValue);
  for (size_t i = 1; i < operands.size(); ++i) {
    if (request.wanted[i] && given.results[i - 1] != kNoValue)
      grads[i] = Convert(graph, copies.at(given.results[i - 1]), graph.type(operands[i]).dtype);
  }
  return grads;
}

}  // namespace

const OpDef kOpInput{.name = "op_input",
                     .attrs = &kAttrsType<MarkAttrs>,
                     .kind = OpKind::kReshard,
                     .precision = PrecisionClass::kAny,
                     .infer = LikeFirst,
                     .gradient = PassOn,
                     .signatures = AsPin};
const OpDef kOpResult{.name = "op_result",
                      .attrs = &kAttrsType<MarkAttrs>,
                      .kind = OpKind::kReshard,
                      .precision = PrecisionClass::kAny,
                      .infer = LikeFirst,
                      .gradient = Replay,
                      .signatures = AsPin};
const OpDef kDetach{.name = "detach",
                    .kind = OpKind::kReshard,
                    .precision = PrecisionClass::kAny,
                    .infer = LikeFirst,
                    .signatures = AsPin};

}  // namespace sluice::ops

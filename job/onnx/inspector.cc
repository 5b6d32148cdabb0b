#include "job/onnx/inspector.h"

#include <algorithm>
#include <ranges>

#include "core/ops/ops.h"

namespace sluice::onnx {

const Node* Inspector::Producer(ValueId value, const OpDef& op) const {
  for (const Node& node : std::views::reverse(graph_.nodes)) {
    if (node.outputs[0] == value) return node.op == &op ? &node : nullptr;
  }
  return nullptr;
}

Step Inspector::StepOf(ValueId value) const {
  const Node* node = Producer(value, ops::kElementwise);
  if (node == nullptr) return {};
  const Expr& expr = node->attrs.As<Expr>();
  const Instr& result = expr.code[expr.results[0]];
  if (result.op == ScalarOp::kInput) return {result.op, {{node->inputs[result.args[0]]}}};
  Step step{result.op};
  for (int i = 0; i < ArityOf(result.op); ++i) {
    const Instr& arg = expr.code[result.args[i]];
    if (arg.op != ScalarOp::kInput && arg.op != ScalarOp::kConstant) return {};
    step.terms.push_back({arg.op == ScalarOp::kInput ? node->inputs[arg.args[0]] : kNoValue, arg.constant});
  }
  return step;
}

std::vector<Term> Inspector::TermsOf(ValueId value, ScalarOp op) const {
  const Step step = StepOf(value);
  return step.op == op ? step.terms : std::vector<Term>(std::max(ArityOf(op), 1));
}

std::optional<Tensor> Inspector::ConstantOf(ValueId value) {
  if (value == kNoValue || !evaluator_.Unknowns(value).empty()) return std::nullopt;
  const absl::StatusOr<Tensor> tensor = evaluator_.Evaluate(value);
  return tensor.ok() ? std::optional(*tensor) : std::nullopt;
}

std::optional<double> Inspector::NumberOf(const Term& term) {
  if (term.value == kNoValue) return term.number;
  const std::optional<Tensor> tensor =
      graph_.type(term.value).size() == 1 ? ConstantOf(term.value) : std::nullopt;
  return tensor ? std::optional(tensor->At(0)) : std::nullopt;
}

}  // namespace sluice::onnx

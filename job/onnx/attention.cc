// Finds the attention that exporters spell out as softmax(scale q k^T + mask) v. It is done here and not in a
// pass, because exporters compute the scale and the mask, which only an Evaluator can see through.
#include "core/ops/attention.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <ranges>

#include "core/ops/ops.h"
#include "job/onnx/call.h"
#include "job/record/evaluator.h"

namespace sluice::onnx {
namespace {

using enum ScalarOp;

// A score from this down has no weight beside any that a model makes.
constexpr double kHidden = -1e9;

// An elementwise node's input, or a number in its formula.
struct Term {
  ValueId value = kNoValue;
  double number = 0;
};

// A node that applies one scalar op.
struct Step {
  ScalarOp op = kConstant;
  std::vector<Term> terms;
};

// Walks back from the probabilities. It adds nothing to the graph, whose nodes it points into.
class Matcher {
 public:
  explicit Matcher(const Call& call) : call_(call), graph_(call.graph()), evaluator_(graph_) {}

  const ops::AttentionOptions& options() const { return options_; }

  // The matmul whose result, scaled and perhaps masked, the probabilities are the softmax of.
  const Node* ProductBehind(ValueId probabilities) {
    ValueId scores = call_.SoftmaxInput(Uncast(probabilities));
    while (scores != kNoValue) {
      scores = Uncast(scores);
      if (const Node* product = Producer(scores, ops::kMatMul)) return product;
      const ValueId unscaled = Unscale(scores);
      scores = unscaled != scores ? unscaled : Unmask(scores);
    }
    return nullptr;
  }

  // Moves a constant factor of `value`, if it has one, to the scale.
  ValueId Unscale(ValueId value) {
    const Step step = StepOf(value);
    for (size_t i = 0; i < (step.op == kMul ? 2U : step.op == kDiv ? 1U : 0U); ++i) {
      const Term& factor = step.terms[1 - i];
      if (!IsLike(step.terms[i], value)) continue;
      const std::optional<double> number = NumberOf(factor);
      if (!number) continue;
      options_.scale *= step.op == kMul ? *number : 1 / *number;
      return step.terms[i].value;
    }
    return value;
  }

  // The newer exporter transposes the keys between two reshapes, which merge the batch and the heads. This
  // is what it transposes, if it has done so.
  ValueId Untransposed(ValueId keys) const {
    const Node* reshape = Producer(keys, ops::kReshape);
    const Node* transpose = reshape == nullptr ? nullptr : Producer(reshape->inputs[0], ops::kTranspose);
    if (transpose == nullptr || transpose->attrs.As<ops::TransposeAttrs>().order != Shape{0, 2, 1})
      return kNoValue;
    const Shape merged = graph_.shape(reshape->inputs[0]);
    const Shape shape = graph_.shape(keys);
    return std::equal(merged.begin() + 1, merged.end(), shape.end() - 2) ? transpose->inputs[0] : kNoValue;
  }

 private:
  const Node* Producer(ValueId value, const OpDef& op) const {
    for (const Node& node : std::views::reverse(graph_.nodes)) {
      if (node.outputs[0] == value) return node.op == &op ? &node : nullptr;
    }
    return nullptr;
  }

  Step StepOf(ValueId value) const {
    const Node* node = Producer(value, ops::kElementwise);
    if (node == nullptr) return {};
    const Expr& expr = node->attrs.As<Expr>();
    const Instr& result = expr.code[expr.results[0]];
    Step step{result.op};
    for (int i = 0; i < ArityOf(result.op); ++i) {
      const Instr& arg = expr.code[result.args[i]];
      if (arg.op != kInput && arg.op != kConstant) return {};
      step.terms.push_back({arg.op == kInput ? node->inputs[arg.args[0]] : kNoValue, arg.constant});
    }
    return step;
  }

  // The terms of the step that makes `value`, or as many absent ones if it is no `op`.
  std::vector<Term> TermsOf(ValueId value, ScalarOp op) const {
    const Step step = StepOf(value);
    return step.op == op ? step.terms : std::vector<Term>(ArityOf(op));
  }

  bool IsLike(const Term& term, ValueId value) const {
    return term.value != kNoValue && graph_.shape(term.value) == graph_.shape(value);
  }

  // A file in 16 bits rounds after each node, which the op need not do.
  ValueId Uncast(ValueId value) const {
    while (true) {
      const Term source = TermsOf(value, kCast)[0];
      if (!IsLike(source, value) || !IsFloat(graph_.type(source.value).dtype)) return value;
      if (!IsFloat(graph_.type(value).dtype)) return value;
      value = source.value;
    }
  }

  std::optional<Tensor> ConstantOf(ValueId value) {
    if (value == kNoValue || !evaluator_.Unknowns(value).empty()) return std::nullopt;
    const absl::StatusOr<Tensor> tensor = evaluator_.Evaluate(value);
    return tensor.ok() ? std::optional(*tensor) : std::nullopt;  // It may be too large.
  }

  std::optional<double> NumberOf(const Term& term) {
    if (term.value == kNoValue) return term.number;
    const std::optional<Tensor> tensor =
        graph_.type(term.value).size() == 1 ? ConstantOf(term.value) : std::nullopt;
    return tensor ? std::optional(tensor->At(0)) : std::nullopt;
  }

  // The scores before a constant mask that is causal or hides nothing, or else kNoValue.
  ValueId Unmask(ValueId scores) {
    const Step step = StepOf(scores);
    for (size_t i = 0; i < 2 && step.op == kAdd; ++i) {
      if (IsLike(step.terms[i], scores) && AbsorbMask(step.terms[1 - i].value, scores, std::identity()))
        return step.terms[i].value;
    }
    for (size_t i = 1; i < 3 && step.op == kSelect; ++i) {
      const std::optional<double> fill = NumberOf(step.terms[3 - i]);
      // Unlike an added one, a fill of 0 changes the scores.
      if (!IsLike(step.terms[i], scores) || !fill || *fill == 0) continue;
      const auto addend = [&](double condition) { return (condition != 0) == (i == 1) ? 0 : *fill; };
      if (AbsorbMask(step.terms[0].value, scores, addend)) return step.terms[i].value;
    }
    return kNoValue;
  }

  // `addend` says what an element of the mask does to its score.
  bool AbsorbMask(ValueId value, ValueId scores, const std::function<double(double)>& addend) {
    const std::optional<Tensor> mask = ConstantOf(value);
    if (!mask) return false;
    const Shape& own = mask->shape();
    const Shape shape = graph_.shape(scores);
    bool empty = true;
    bool causal = own.size() >= 2 && std::equal(own.end() - 2, own.end(), shape.end() - 2);
    const Tensor floats = mask->Cast(DType::kF32);
    int64_t index = 0;
    for (const float element : floats.values<float>()) {
      const double added = addend(element);
      empty &= added == 0;
      if (causal) {
        const bool seen = index % own.back() <= index / own.back() % own.end()[-2];
        // So far the scale is that of the steps after the mask.
        causal = seen ? added == 0 : added * options_.scale <= kHidden;
      }
      if (!empty && !causal) return false;
      ++index;
    }
    options_.causal |= !empty;
    return true;
  }

  const Call& call_;
  const Graph& graph_;
  Evaluator evaluator_;
  ops::AttentionOptions options_;
};

// A rank of 3 means one head.
Shape WithHeads(Shape shape) {
  if (shape.size() == 3) shape.insert(shape.begin() + 1, 1);
  return shape;
}

}  // namespace

ValueId MatMulOrAttention(const Call& call, ValueId a, ValueId b) {
  Graph& graph = call.graph();
  const Shape values = graph.shape(b);
  const auto rank = std::ssize(values);
  const auto plain = [&] { return ops::BroadcastMatMul(graph, a, b); };
  if (!graph.status().ok() || (rank != 3 && rank != 4)) return plain();
  Matcher matcher(call);
  const Node* product = matcher.ProductBehind(a);
  if (product == nullptr || product->attrs.As<ops::Transposes>().a || product->attrs.As<ops::Transposes>().b)
    return plain();
  const ValueId q = matcher.Unscale(product->inputs[0]);
  const ValueId transposed = matcher.Unscale(product->inputs[1]);
  Shape keys = graph.shape(transposed);
  std::swap(keys.back(), keys.end()[-2]);
  if (keys != values || graph.type(q).dtype != graph.type(b).dtype ||
      !std::isfinite(static_cast<float>(matcher.options().scale))) {
    return plain();
  }

  ValueId k = matcher.Untransposed(transposed);
  if (k == kNoValue) k = ops::Transpose(graph, transposed, rank == 3 ? Shape{0, 2, 1} : Shape{0, 1, 3, 2});
  // In statements of their own, so that the order of the nodes does not depend on the compiler.
  const ValueId q_heads = ops::Reshape(graph, q, WithHeads(graph.shape(q)));
  const ValueId k_heads = ops::Reshape(graph, k, WithHeads(keys));
  const ValueId v_heads = ops::Reshape(graph, b, WithHeads(values));
  return ops::Reshape(graph, ops::Attention(graph, q_heads, k_heads, v_heads, matcher.options()),
                      graph.shape(q));
}

}  // namespace sluice::onnx

// Finds the attention that exporters spell out as softmax(scale q k^T + mask) v. It is done here and not in a
// pass, because exporters compute the scale and the mask, which only an Evaluator can see through.
#include "core/ops/attention.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <optional>

#include "core/ops/given_gradient.h"
#include "core/ops/ops.h"
#include "job/onnx/attention_mask.h"
#include "job/onnx/call.h"

namespace sluice::onnx {
namespace {

using enum ScalarOp;

// A score from this down has no weight beside any that a model makes.
constexpr double kHidden = -1e9;
// From this down, adding any score that a model makes leaves an f32 as it is.
constexpr double kAbsorbing = -1e30;

// What the file gives for a query that sees no key. The op gives 0.
enum class EmptyRow : uint8_t {
  kZero,
  kMean,        // Of all the values, since all scores are replaced by one number.
  kSlopedMean,  // The same, but the scores are lost by rounding, and so still get a gradient.
};

struct Match {
  ValueId q = kNoValue;
  ValueId transposed_keys = kNoValue;
  ops::AttentionOptions options;
  EmptyRow empty_row = EmptyRow::kZero;
};

// Walks back from the probabilities.
class Matcher {
 public:
  Matcher(const Call& call, Inspector& inspector, AttentionMask& mask)
      : call_(call), graph_(call.graph()), inspector_(inspector), mask_(mask) {}

  std::optional<Match> Run(ValueId probabilities) {
    const ValueId weights = Uncast(probabilities);
    const ValueId unguarded = Uncast(Unguard(weights));
    const SoftmaxSource softmax = call_.SourceOfSoftmax(unguarded);
    const Node* product = ProductBehind(softmax.input);
    if (product == nullptr || product->attrs.As<ops::Transposes>().a ||
        product->attrs.As<ops::Transposes>().b)
      return std::nullopt;
    match_.q = Unscale(product->inputs[0]);
    match_.transposed_keys = Unscale(product->inputs[1]);
    if (!std::isfinite(static_cast<float>(match_.options.scale)) || !mask_.SetBand(match_.options))
      return std::nullopt;
    if (!mask_.padded()) return match_;
    if (fill_ == -HUGE_VAL) {
      // Otherwise the file gives NaN.
      const bool zero = unguarded != weights || softmax.form == SoftmaxForm::kZeroIfAllMasked;
      return zero ? std::optional(match_) : std::nullopt;
    }
    // All the hidden scores of a row must reach the softmax as one finite number.
    if (masks_ > 1 || rounded_ || fill_ > kAbsorbing || fill_ < -FLT_MAX) return std::nullopt;
    match_.empty_row = added_ ? EmptyRow::kSlopedMean : EmptyRow::kMean;
    return match_;
  }

 private:
  // The matmul whose result, scaled and perhaps masked, the scores are.
  const Node* ProductBehind(ValueId scores) {
    while (scores != kNoValue) {
      const ValueId uncast = Uncast(scores);
      rounded_ |= uncast != scores && masks_ == 0;
      if (const Node* product = inspector_.Producer(uncast, ops::kMatMul)) return product;
      const ValueId unscaled = Unscale(uncast);
      scores = unscaled != uncast ? unscaled : Unmask(uncast);
    }
    return nullptr;
  }

  bool IsLike(const Term& term, ValueId value) const {
    return term.value != kNoValue && graph_.shape(term.value) == graph_.shape(value);
  }

  // A file in 16 bits rounds after each node, which the op need not do.
  ValueId Uncast(ValueId value) const {
    while (true) {
      const Term source = inspector_.TermsOf(value, kCast)[0];
      if (!IsLike(source, value) || !IsFloat(graph_.type(source.value).dtype)) return value;
      if (!IsFloat(graph_.type(value).dtype)) return value;
      value = source.value;
    }
  }

  // PyTorch replaces the NaN of a row that sees no key by 0.
  ValueId Unguard(ValueId weights) {
    const std::vector<Term> terms = inspector_.TermsOf(weights, kSelect);
    const Node* test = inspector_.Producer(terms[0].value, ops::kElementwise);
    if (test == nullptr || !IsLike(terms[2], weights) || test->inputs != ValueIds{terms[2].value})
      return weights;
    const auto is_nan = [](ExprBuilder&, const Scalars& x) { return Scalars{IsNaN(x[0])}; };
    const bool guards = test->attrs.As<Expr>() == ops::Trace(graph_, test->inputs, is_nan).expr;
    return guards && inspector_.NumberOf(terms[1]) == 0 ? terms[2].value : weights;
  }

  // Moves a constant factor of `value`, if it has one, to the scale.
  ValueId Unscale(ValueId value) {
    const Step step = inspector_.StepOf(value);
    for (size_t i = 0; i < (step.op == kMul ? 2U : step.op == kDiv ? 1U : 0U); ++i) {
      const Term& factor = step.terms[1 - i];
      if (!IsLike(step.terms[i], value)) continue;
      const std::optional<double> number = inspector_.NumberOf(factor);
      if (!number) continue;
      match_.options.scale *= step.op == kMul ? *number : 1 / *number;
      return step.terms[i].value;
    }
    return value;
  }

  // The scores before a mask that the op can apply, or else kNoValue.
  ValueId Unmask(ValueId scores) {
    const Step step = inspector_.StepOf(scores);
    ++masks_;
    added_ = step.op == kAdd;
    for (size_t i = 0; i < 2 && added_; ++i) {
      const ValueId addend = step.terms[1 - i].value;
      if (!IsLike(step.terms[i], scores) || addend == kNoValue) continue;
      const std::vector<Term> choice = inspector_.TermsOf(addend, kSelect);
      for (size_t seen = 1; seen < 3 && choice[0].value != kNoValue; ++seen) {
        if (inspector_.NumberOf(choice[seen]) == 0 && Hides(inspector_.NumberOf(choice[3 - seen])))
          return mask_.Require(choice[0].value, seen == 1) ? step.terms[i].value : kNoValue;
      }
      const auto sees = [&](float element) {
        return element == 0 || Hides(element) ? std::optional(element == 0) : std::nullopt;
      };
      if (mask_.RequireConstant(addend, sees)) return step.terms[i].value;
    }
    for (size_t i = 1; i < 3 && step.op == kSelect; ++i) {
      if (IsLike(step.terms[i], scores) && step.terms[0].value != kNoValue &&
          Hides(inspector_.NumberOf(step.terms[3 - i])))
        return mask_.Require(step.terms[0].value, i == 1) ? step.terms[i].value : kNoValue;
    }
    return kNoValue;
  }

  // Whether a score of `fill` has no weight. If so, it counts among the fills.
  bool Hides(std::optional<double> fill) {
    // So far the scale is that of the steps after the mask.
    const double scaled = fill.value_or(0) * match_.options.scale;
    if (!(scaled <= kHidden)) return false;
    fill_ = std::max(fill_, scaled);
    return true;
  }

  const Call& call_;
  const Graph& graph_;
  Inspector& inspector_;
  AttentionMask& mask_;
  Match match_;
  int masks_ = 0;
  double fill_ = -HUGE_VAL;  // The highest that any mask gives a hidden score.
  bool added_ = false;       // Whether the first mask adds it.
  bool rounded_ = false;     // Whether the scores change their type after the last.
};

// What `keys` are the transpose of, if they are seen to be one, perhaps in another shape. The newer exporter
// transposes them between two reshapes, which merge the batch and the heads.
ValueId Untransposed(const Inspector& inspector, ValueId keys) {
  const Node* reshape = inspector.Producer(keys, ops::kReshape);
  const ValueId merged = reshape == nullptr ? keys : reshape->inputs[0];
  const Node* transpose = inspector.Producer(merged, ops::kTranspose);
  if (transpose == nullptr) return kNoValue;
  const Shape& order = transpose->attrs.As<ops::TransposeAttrs>().order;
  if (order != Shape{0, 2, 1} && order != Shape{0, 1, 3, 2}) return kNoValue;
  const Shape from = inspector.graph().shape(merged);
  const Shape to = inspector.graph().shape(keys);
  return std::equal(from.end() - 2, from.end(), to.end() - 2) ? transpose->inputs[0] : kNoValue;
}

// The [B,G,1,S,D] of which `heads` has each head several times in a row, or else kNoValue.
ValueId Unrepeated(const Inspector& inspector, ValueId heads) {
  const Shape shape = inspector.graph().shape(heads);
  while (const Node* reshape = inspector.Producer(heads, ops::kReshape)) heads = reshape->inputs[0];
  const ValueId source = inspector.TermsOf(heads, kInput)[0].value;
  const Shape once = inspector.graph().shape(source);
  if (once.size() != 5 || ElementCount(shape) == 0 || once != Shape{shape[0], once[1], 1, shape[2], shape[3]})
    return kNoValue;
  const Shape copies{shape[0], once[1], shape[1] / once[1], shape[2], shape[3]};
  return inspector.graph().shape(heads) == copies ? source : kNoValue;
}

// A rank of 3 means one head.
Shape WithHeads(Shape shape) {
  if (shape.size() == 3) shape.insert(shape.begin() + 1, 1);
  return shape;
}

// Zero, with the gradient that the scores of uniform weights pass to q and k. That is linear in the scores,
// so the keys can be summed over first.
ValueId SlopeOfMean(Graph& graph, ValueId q, ValueId k, ValueId v, ValueId mean, double scale) {
  const double factor = scale / static_cast<double>(graph.shape(v)[2]);
  const ValueId centred =
      ops::Map(graph, {v, mean}, [&](const Scalars& x) { return (x[0] - x[1]) * factor; });
  const ValueId moments = ops::MatMul(graph, k, graph.Add(ops::kDetach, {centred}), /*transpose_a=*/true);
  const ValueId linear = ops::MatMul(graph, q, moments);
  return ops::Map(graph, kSub, {linear, graph.Add(ops::kDetach, {linear})});
}

// The op, with the file's result for the queries that see no key.
ValueId AttendAsFile(const Call& call, ValueId q, ValueId k, ValueId v, const Match& match) {
  Graph& graph = call.graph();
  const ValueId y = AttendToRepeatedHeads(graph, q, k, v, match.options);
  if (match.empty_row == EmptyRow::kZero || !graph.status().ok()) return y;
  Shape rows = graph.shape(y);
  rows.back() = 1;
  const ValueId log_sums = ops::Reshape(graph, graph.nodes.back().outputs[1], rows);
  ValueId filler = ops::Mean(graph, v, {2});
  if (match.empty_row == EmptyRow::kSlopedMean && call.recorder().differentiates())
    filler = ops::Map(graph, kAdd, {filler, SlopeOfMean(graph, q, k, v, filler, match.options.scale)});
  const ValueId empty = ops::Map(graph, {log_sums}, [](const Scalars& x) { return x[0] == -HUGE_VAL; });
  return ops::Map(graph, {empty, filler, y}, [](const Scalars& x) { return Select(x[0], x[1], x[2]); });
}

}  // namespace

ValueId AttendToRepeatedHeads(Graph& graph, ValueId q, ValueId k, ValueId v,
                              const ops::AttentionOptions& options) {
  const Inspector inspector(graph);
  const ValueId keys = Unrepeated(inspector, k);
  const ValueId values = Unrepeated(inspector, v);
  if (Shape shape = graph.shape(keys); keys != kNoValue && shape == graph.shape(values)) {
    shape.erase(shape.begin() + 2);
    k = ops::Reshape(graph, keys, shape);
    v = ops::Reshape(graph, values, shape);
  }
  return ops::Attention(graph, q, k, v, options);
}

ValueId MatMulOrAttention(const Call& call, ValueId a, ValueId b) {
  Graph& graph = call.graph();
  const Shape values = graph.shape(b);
  const auto rank = std::ssize(values);
  const auto plain = [&] { return ops::BroadcastMatMul(graph, a, b); };
  if (!graph.status().ok() || (rank != 3 && rank != 4) || graph.type(a).rank() != rank) return plain();
  Inspector inspector(graph);
  AttentionMask mask(inspector, graph.shape(a));
  std::optional<Match> match = Matcher(call, inspector, mask).Run(a);
  if (!match) return plain();
  Shape keys = graph.shape(match->transposed_keys);
  std::swap(keys.back(), keys.end()[-2]);
  if (keys != values || graph.type(match->q).dtype != graph.type(b).dtype) return plain();

  ValueId k = Untransposed(inspector, match->transposed_keys);
  if (k == kNoValue)
    k = ops::Transpose(graph, match->transposed_keys, rank == 3 ? Shape{0, 2, 1} : Shape{0, 1, 3, 2});
  mask.SetSegments(graph, match->options);
  // In statements of their own, so that the order of the nodes does not depend on the compiler.
  const Shape queries = graph.shape(match->q);
  const ValueId q_heads = ops::Reshape(graph, match->q, WithHeads(queries));
  const ValueId k_heads = ops::Reshape(graph, k, WithHeads(keys));
  const ValueId v_heads = ops::Reshape(graph, b, WithHeads(values));
  return ops::Reshape(graph, AttendAsFile(call, q_heads, k_heads, v_heads, *match), queries);
}

}  // namespace sluice::onnx

#include "job/onnx/attention_mask.h"

#include <algorithm>
#include <utility>

#include "core/ops/build.h"

namespace sluice::onnx {

AttentionMask::AttentionMask(Inspector& inspector, Shape scores)
    : inspector_(inspector), scores_(std::move(scores)), queries_(scores_.end()[-2]), keys_(scores_.back()) {}

bool AttentionMask::Require(ValueId condition, bool seen_if) {
  // A condition that uses its parts twice over would otherwise take exponential time.
  constexpr int kMostSteps = 64;
  std::vector<Literal> open{{condition, seen_if}};
  for (int step = 0; step < kMostSteps && !open.empty(); ++step) {
    const Literal literal = open.back();
    open.pop_back();
    const auto sees = [&](float element) { return (element != 0) == literal.seen_if; };
    if (const std::optional<std::vector<Literal>> parts = PartsOf(literal)) {
      open.insert(open.end(), parts->begin(), parts->end());
    } else if (!RequireOrder(literal) && !RequireConstant(literal.condition, sees) &&
               !RequirePadding(literal)) {
      return false;
    }
  }
  return open.empty();
}

std::optional<std::vector<AttentionMask::Literal>> AttentionMask::PartsOf(Literal literal) const {
  const auto [op, terms] = inspector_.StepOf(literal.condition);
  if (op == ScalarOp::kInput) return {{{terms[0].value, literal.seen_if}}};
  if (op == ScalarOp::kEqual && inspector_.graph().type(terms[0].value).dtype == DType::kBool &&
      terms[1].value == kNoValue && terms[1].number == 0) {
    return {{{terms[0].value, !literal.seen_if}}};
  }
  // And is `a ? b : a`. Or is `a ? a : b`, which is false where both are.
  if (op != ScalarOp::kSelect) return std::nullopt;
  const Term& repeated = terms[literal.seen_if ? 2 : 1];
  if (repeated.value != terms[0].value || repeated.number != terms[0].number) return std::nullopt;
  std::vector<Literal> parts;
  for (const Term& term : {terms[0], terms[literal.seen_if ? 1 : 2]}) {
    if (term.value == kNoValue && (term.number != 0) != literal.seen_if) return std::nullopt;
    if (term.value != kNoValue) parts.push_back({term.value, literal.seen_if});
  }
  return parts;
}

bool AttentionMask::LiesAlong(ValueId value, size_t from_end) const {
  const Shape shape = inspector_.graph().shape(value);
  const int64_t size = scores_[scores_.size() - from_end];
  return shape.size() >= from_end && shape[shape.size() - from_end] == size && ElementCount(shape) == size;
}

// A comparison of the keys' positions with the queries' is understood without making all its results.
bool AttentionMask::RequireOrder(Literal literal) {
  const auto [op, terms] = inspector_.StepOf(literal.condition);
  if (op != ScalarOp::kLess && op != ScalarOp::kLessEqual) return false;
  const bool keys_first = LiesAlong(terms[0].value, 1);
  const ValueId of_keys = terms[keys_first ? 0 : 1].value;
  const ValueId of_queries = terms[keys_first ? 1 : 0].value;
  if (!LiesAlong(of_keys, 1) || !LiesAlong(of_queries, 2) ||
      inspector_.graph().type(of_keys).dtype != DType::kI64)
    return false;
  const std::optional<Tensor> key_positions = inspector_.ConstantOf(of_keys);
  const std::optional<Tensor> query_positions = inspector_.ConstantOf(of_queries);
  if (!key_positions || !query_positions) return false;
  const std::span<const int64_t> keys = key_positions->values<int64_t>();
  if (!std::ranges::is_sorted(keys)) return false;
  // Whether a key at the query's own position goes with those before it.
  const bool inclusive = keys_first == (op == ScalarOp::kLessEqual);
  std::vector<Keys> seen;
  for (const int64_t query : query_positions->values<int64_t>()) {
    const int64_t cut =
        (inclusive ? std::ranges::upper_bound(keys, query) : std::ranges::lower_bound(keys, query)) -
        keys.begin();
    seen.push_back(keys_first == literal.seen_if ? Keys{0, cut} : Keys{cut, keys_});
  }
  Narrow(seen);
  return true;
}

bool AttentionMask::RequireConstant(ValueId value, const std::function<std::optional<bool>(float)>& sees) {
  const std::optional<Tensor> constant = inspector_.ConstantOf(value);
  if (!constant) return false;
  const Tensor floats = constant->Cast(DType::kF32);
  const std::span<const float> elements = floats.values<float>();
  const auto shows = [&](float element) { return sees(element) == true; };
  const auto hides = [&](float element) { return sees(element) == false; };
  if (std::ranges::all_of(elements, shows)) return true;
  const Shape& shape = floats.shape();
  if (shape.size() < 2 || shape.end()[-2] != queries_ || shape.back() != keys_) return false;
  std::vector<Keys> seen;
  for (int64_t index = 0; index * keys_ < floats.size(); ++index) {
    const std::span<const float> row = elements.subspan(index * keys_, keys_);
    const auto begin = std::ranges::find_if_not(row, hides);
    const auto end = std::find_if_not(begin, row.end(), shows);
    if (!std::all_of(end, row.end(), hides)) return false;
    const Keys own{begin - row.begin(), end - row.begin()};
    if (index < queries_) seen.push_back(own);
    if (seen[index % queries_] != own) return false;
  }
  Narrow(seen);
  return true;
}

bool AttentionMask::RequirePadding(Literal literal) {
  if (keys_ == 0 || !ops::BroadcastsTo(inspector_.graph().shape(literal.condition), PaddingShape()))
    return false;
  padding_.push_back(literal);
  return true;
}

void AttentionMask::Narrow(std::span<const Keys> keys) {
  seen_.resize(queries_, {0, keys_});
  for (int64_t i = 0; i < queries_; ++i)
    seen_[i] = {std::max(seen_[i].begin, keys[i].begin), std::min(seen_[i].end, keys[i].end)};
}

Shape AttentionMask::PaddingShape() const {
  Shape shape = scores_;
  std::fill(shape.begin() + 1, shape.end() - 1, 1);
  return shape;
}

bool AttentionMask::SetBand(ops::AttentionOptions& options) const {
  if (std::ranges::count(seen_, Keys{0, keys_}) == std::ssize(seen_)) return true;
  const int64_t window = queries_ - seen_.back().begin;
  for (int64_t query = 0; query < queries_; ++query) {
    const Keys band{std::max<int64_t>(query + 1 - window, 0), std::min(query + 1, keys_)};
    if (seen_[query] != band || band.begin >= band.end) return false;
  }
  options.causal = true;
  if (window < queries_) options.window = window;
  return true;
}

void AttentionMask::SetSegments(Graph& graph, ops::AttentionOptions& options) const {
  if (!padded()) return;
  ValueIds conditions;
  for (const Literal& literal : padding_) conditions.push_back(literal.condition);
  const auto id = [&](ExprBuilder& builder, const ops::Scalars& x) {
    Scalar seen = builder.Constant(1, DType::kI64);
    for (size_t i = 0; i < x.size(); ++i)
      seen = padding_[i].seen_if ? Select(x[i], seen, seen.Like(0)) : Select(x[i], seen.Like(0), seen);
    return ops::Scalars{seen};
  };
  options.key_segments =
      ops::Reshape(graph, ops::MapMany(graph, conditions, id, PaddingShape())[0], {scores_[0], keys_});
  options.query_segments = ops::Fill(graph, {scores_[0], queries_}, DType::kI64, 1);
}

}  // namespace sluice::onnx

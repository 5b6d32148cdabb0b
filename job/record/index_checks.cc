#include "job/record/index_checks.h"

#include <algorithm>
#include <map>

#include "core/base/status.h"
#include "core/ops/build.h"
#include "core/ops/ops.h"
#include "job/nn/losses.h"

namespace sluice {
namespace {

// A verdict is 0, or else holds the rule in its upper bits and the index in the lower. Earlier rules give
// larger ones, so a maximum finds the cause and not what follows from it.
constexpr int kIndexBits = 40;
constexpr int64_t kMostRules = int64_t{1} << 22;
constexpr int64_t kIndexOffset = int64_t{1} << (kIndexBits - 1);
constexpr int64_t kFarthestIndex = kIndexOffset - 1;

Scalar VerdictOn(Scalar index, const IndexRule& rule, int64_t number) {
  const auto constant = [&](int64_t value) { return index.Like(static_cast<double>(value)); };
  const Scalar shown = Apply(ScalarOp::kMin, Apply(ScalarOp::kMax, index, constant(-kFarthestIndex)),
                             constant(kFarthestIndex));
  Scalar broken = shown + constant(((kMostRules - number) << kIndexBits) + kIndexOffset);
  if (rule.kind == IndexRule::Kind::kClass)
    broken = Select(index == constant(kIgnoredTarget), constant(0), broken);
  const Scalar lowest = constant(rule.kind == IndexRule::Kind::kFromEitherEnd ? -rule.size : 0);
  return Select(index < lowest, broken, Select(index < constant(rule.size), constant(0), broken));
}

}  // namespace

void AddIndexCheck(Graph& graph, ValueId indices, IndexRule rule) {
  const TensorType type = graph.type(indices);
  if (!graph.status().ok() || IsFloat(type.dtype) || type.size() == 0) return;
  const int64_t number = std::ssize(graph.index_rules);
  if (number == kMostRules) return graph.Fail(Invalid("a step may look up at most ", kMostRules, " times"));
  const ValueId each = ops::Map(graph, {indices}, [&](const ops::Scalars& x) {
    return VerdictOn(Cast(x[0], DType::kI64), rule, number);
  });
  // Axis 0 may be divided among ranks, so it stays until all checks can share one collective.
  const Shape inner = ops::AxisRange(1, type.rank());
  const int64_t rows = type.shape.empty() ? 1 : type.shape[0];
  rule.verdicts = ops::Reshape(graph, ops::Reduce(graph, ops::kReduceMax, each, inner), {rows});
  rule.origin = ToString(graph.origin);
  graph.index_rules.push_back(std::move(rule));
}

void AddIndexVerdict(Graph& graph) {
  if (graph.index_rules.empty()) return;
  graph.origin = {.scope = "index checks"};
  const auto keep_worse = [&](ValueId& worst, ValueId next) {
    worst = worst == kNoValue ? next : ops::Map(graph, ScalarOp::kMax, {worst, next});
  };
  std::map<Shape, ValueId> by_shape;
  for (const IndexRule& rule : graph.index_rules) {
    if (rule.verdicts == kNoValue) continue;
    keep_worse(by_shape.try_emplace(graph.shape(rule.verdicts), kNoValue).first->second, rule.verdicts);
  }
  ValueId verdict = kNoValue;
  for (const auto& [shape, verdicts] : by_shape)
    keep_worse(verdict, ops::Reduce(graph, ops::kReduceMax, verdicts, {0}));
  graph.outputs.push_back(
      {kIndexVerdict, verdict != kNoValue ? verdict : ops::Fill(graph, {1}, DType::kI64, 0)});
}

void MoveIndexVerdictLast(Graph& graph) {
  std::ranges::stable_partition(graph.outputs,
                                [](const GraphOutput& output) { return output.name != kIndexVerdict; });
}

absl::Status ReadIndexVerdict(const std::vector<IndexRule>& rules, std::span<void* const> outputs) {
  const int64_t code = rules.empty() ? 0 : *static_cast<const int64_t*>(outputs.back());
  if (code == 0) return absl::OkStatus();
  const IndexRule& rule = rules[kMostRules - (code >> kIndexBits)];
  const int64_t index = code % (int64_t{1} << kIndexBits) - kIndexOffset;
  const std::string shown = absl::StrCat(index, std::abs(index) == kFarthestIndex ? " or beyond" : "");
  if (rule.kind == IndexRule::Kind::kClass)
    return Invalid(rule.origin, ": a target has the class ", shown, ", but ", ClassesAllowed(rule.size));
  return Invalid(rule.origin, ": the index ", shown, " is out of range for an axis of size ", rule.size);
}

std::string ClassesAllowed(int64_t classes) {
  return absl::StrCat("classes are 0 to ", classes - 1, ", or ", kIgnoredTarget, " for none");
}

}  // namespace sluice

#include <algorithm>
#include <limits>
#include <map>
#include <ranges>

#include "core/base/names.h"
#include "core/base/status.h"
#include "core/ops/composed.h"
#include "scheduler/training/passes.h"

namespace sluice {
namespace {

using ops::Scalars;

ValueId SquaresOf(Graph& graph, ValueId gradient) {
  return ops::SumAll(graph, ops::Map(graph, ScalarOp::kMul, {gradient, gradient}));
}

ValueId SumOfSquares(Graph& graph, const std::vector<ParameterGradient>& gradients) {
  ValueId total = ops::Fill(graph, {}, DType::kF32, 0);
  // The last layers' gradients are ready first.
  for (const ParameterGradient& each : std::views::reverse(gradients))
    total = ops::Map(graph, ScalarOp::kAdd, {total, SquaresOf(graph, each.gradient)});
  return total;
}

ValueId SquaresByName(Graph& graph, const Training& training,
                      const std::vector<ParameterGradient>& gradients) {
  const ValueId zero = ops::Fill(graph, {}, DType::kF32, 0);
  std::map<std::string, ValueId> squares;
  for (const Variable& variable : graph.variables) {
    if (variable.kind == Variable::Kind::kParameter && !training.Freezes(variable.name))
      squares[variable.name] = zero;
  }
  for (const auto& [variable, gradient] : gradients)
    squares[graph.variables[variable].name] = SquaresOf(graph, gradient);
  const auto values = std::views::values(squares);
  return ops::Stack(graph, {values.begin(), values.end()}, 0);
}

// What each update must know of all the gradients together. Whatever nothing reads is not computed.
struct Verdict {
  ValueId norm = kNoValue;  // Before clipping.
  ValueId clipped_norm = kNoValue;
  // These two may stay kNoValue.
  ValueId factor = kNoValue;  // Multiplies them, to undo the loss scale and to clip.
  ValueId finite = kNoValue;  // If false, the step is skipped.
};

// Clips as torch.nn.utils.clip_grad_norm_ does. `loss_scale` may be kNoValue.
Verdict Judge(Graph& graph, const std::vector<ParameterGradient>& gradients, std::optional<double> max_norm,
              ValueId loss_scale) {
  const bool scaled = loss_scale != kNoValue;
  const ValueId squares = SumOfSquares(graph, gradients);
  ValueIds results = ops::MapMany(graph, {squares, loss_scale}, [&](ExprBuilder&, const Scalars& x) {
    const Scalar unscale = scaled ? 1 / x[1] : x[0].Like(1);
    const Scalar norm = Apply(ScalarOp::kSqrt, x[0]) * unscale;
    const Scalar clip =
        max_norm ? Apply(ScalarOp::kMin, *max_norm / (norm + 1e-6), norm.Like(1)) : norm.Like(1);
    Scalars all{norm, norm * clip};
    if (scaled || max_norm) all.push_back(unscale * clip);
    // Any infinity or NaN among the gradients reaches their sum.
    if (scaled) all.push_back(x[0] < std::numeric_limits<double>::infinity());
    return all;
  });
  results.resize(4, kNoValue);
  return {results[0], results[1], results[2], results[3]};
}

size_t AddState(Graph& graph, const std::string& name, const TensorType& type) {
  graph.AddVariable(name, type, Variable::Kind::kOptimizer, Initializer::Constant(0));
  return graph.variables.size() - 1;
}

// It begins as the weight does.
size_t AddAverage(Graph& graph, size_t weight) {
  const Variable of = graph.variables[weight];
  graph.AddVariable(absl::StrCat(kAveragePrefix, of.name), {DType::kF32, graph.shape(of.value)},
                    Variable::Kind::kOptimizer, of.initializer);
  return graph.variables.size() - 1;
}

ValueId NextAverage(Graph& graph, size_t average, ValueId weight, double decay) {
  return ops::Map(graph, {graph.variables[average].value, weight},
                  [&](const Scalars& x) { return decay * x[0] + (1 - decay) * Cast(x[1], DType::kF32); });
}

// Of the float statistics that the step changes.
void AverageStatistics(Graph& graph, double decay, ValueId finite) {
  for (size_t index = 0, count = graph.variables.size(); index < count; ++index) {
    const Variable statistic = graph.variables[index];
    if (statistic.kind != Variable::Kind::kStatistic || statistic.updated == kNoValue ||
        !IsFloat(graph.type(statistic.value).dtype))
      continue;
    graph.origin = {.scope = statistic.name, .role = Role::kUpdate, .stage = statistic.stage};
    const size_t average = AddAverage(graph, index);
    ValueId next = NextAverage(graph, average, statistic.updated, decay);
    if (finite != kNoValue)
      next = ops::Map(graph, ScalarOp::kSelect, {finite, next, graph.variables[average].value});
    graph.variables[average].updated = next;
  }
}

// Adds 1 to a counter, if `condition` holds or is kNoValue. After its readers, so that it works in place.
void Count(Graph& graph, size_t counter, ValueId condition) {
  const ValueId count = graph.variables[counter].value;
  graph.variables[counter].updated = ops::Map(graph, {count, condition}, [&](const Scalars& x) {
    return condition == kNoValue ? x[0] + 1 : Select(x[1], x[0] + 1, x[0]);
  });
}

// One parameter's update.
class UpdateBuilder {
 public:
  UpdateBuilder(Graph& graph, size_t variable, const Training& training)
      : graph_(graph),
        training_(training),
        name_(graph.variables[variable].name),
        origin_{.scope = name_, .role = Role::kUpdate},
        type_{DType::kF32, graph.shape(graph.variables[variable].value)},
        first_(graph.nodes.size()),
        changes_{{.variable = variable}} {}

  // `operands` has the gradient and the scalars.
  void Add(const ParameterGroup& group, RuleOperands operands, const Verdict& verdict) {
    graph_.origin = origin_;
    if (verdict.factor != kNoValue)
      operands.gradient = ops::Map(graph_, ScalarOp::kMul, {operands.gradient, verdict.factor});
    const DType stored = graph_.type(ValueOf(changes_[0])).dtype;
    operands.weight = ops::Convert(graph_, ValueOf(changes_[0]), DType::kF32);
    // Most updates are too small to change 16 bits, so they add up beside them.
    if (stored != DType::kF32) {
      changes_.emplace_back(AddState(graph_, absl::StrCat(kLowBitsPrefix, name_), type_), "/");
      operands.weight = ops::Map(graph_, ScalarOp::kAdd, {operands.weight, ValueOf(changes_[1])});
    }
    operands.state = [&](std::string_view state) {
      const Change& change = StateCalled(state);
      return change.next == kNoValue ? ValueOf(change) : change.next;
    };
    operands.assign = [&](std::string_view state, ValueId next) {
      StateCalled(state).next = Checked(state, next);
    };
    const ValueId next = Checked("weight", group.rule(graph_, operands));
    graph_.origin = origin_;
    changes_[0].next = ops::Convert(graph_, next, stored);
    if (stored != DType::kF32)
      changes_[1].next =
          ops::Map(graph_, ScalarOp::kSub, {next, ops::Convert(graph_, changes_[0].next, DType::kF32)});
    if (training_.average && graph_.status().ok()) {
      const size_t average = AddAverage(graph_, changes_[0].variable);
      changes_.emplace_back(average, "/", NextAverage(graph_, average, next, *training_.average));
    }
    if (graph_.status().ok()) Finish(verdict.finite);
  }

 private:
  struct Change {
    size_t variable = 0;
    std::string state;
    ValueId next = kNoValue;
  };

  ValueId ValueOf(const Change& change) const { return graph_.variables[change.variable].value; }

  Change& StateCalled(std::string_view state) {
    const std::string start = absl::StrCat(training_.state_prefix, state, "/");
    if (state.empty() || state.find('/') != std::string_view::npos || IsReservedWord(state)) {
      graph_.Fail(Invalid("the optimizer calls its state \"", state,
                          "\", but that must be a name without a slash, and not average, low_bits or state"));
    }
    const auto known = std::ranges::find(changes_.begin() + 1, changes_.end(), state, &Change::state);
    if (known != changes_.end()) return *known;
    return changes_.emplace_back(AddState(graph_, start + name_, type_), std::string(state));
  }

  ValueId Checked(std::string_view what, ValueId next) {
    if (graph_.type(next) != type_)
      graph_.Fail(Invalid("the optimizer's next ", what, " is ", ToString(graph_.type(next)),
                          ", but must be ", ToString(type_)));
    return next;
  }

  // The last steps become one node, so that the weight and its state are each read and written once.
  void Finish(ValueId finite) {
    std::erase_if(changes_, [](const Change& change) { return change.next == kNoValue; });
    ValueIds results;
    for (const Change& change : changes_)
      results.push_back(finite == kNoValue
                            ? change.next
                            : ops::Map(graph_, ScalarOp::kSelect, {finite, change.next, ValueOf(change)}));
    results = ops::AsOneNode(graph_, first_, results,
                             [&](const Node& node) { return graph_.shape(node.outputs[0]) == type_.shape; });
    for (size_t i = 0; i < results.size(); ++i) graph_.variables[changes_[i].variable].updated = results[i];
    for (Node& node : graph_.nodes | std::views::drop(first_)) node.origin = origin_;
  }

  Graph& graph_;
  const Training& training_;
  std::string name_;
  Origin origin_;
  TensorType type_;
  size_t first_;                 // Of its nodes.
  std::vector<Change> changes_;  // The weight's comes first.
};

const ParameterGroup& GroupOf(const Training& training, const std::string& parameter) {
  const auto group = std::ranges::find_if(
      training.groups, [&](const ParameterGroup& each) { return AnyMatches(each.patterns, parameter); });
  return group == training.groups.end() ? training.rest : *group;
}

absl::Status CheckTraining(const Graph& graph, const Training& training) {
  if (const double norm = training.max_gradient_norm.value_or(1); !(norm > 0))
    return Invalid("the gradient norm to clip at is ", norm, ", but must be above 0");
  RETURN_IF_ERROR(CheckSetting("the average's decay", training.average.value_or(0), 0, 1));
  for (int64_t number = 0; const ParameterGroup& group : training.groups) {
    if (group.patterns.empty()) return Invalid("a group has no patterns");
    for (const std::string& pattern : group.patterns)
      RETURN_IF_ERROR(
          WithCause({Cause::Kind::kGroup, number}, CheckMatchesParameter(graph, "group's", pattern)));
    const auto is_own = [&](const Variable& variable) {
      return variable.kind == Variable::Kind::kParameter && &GroupOf(training, variable.name) == &group;
    };
    if (std::ranges::none_of(graph.variables, is_own))
      return WithCause(
          {Cause::Kind::kGroup, number},
          Invalid("the group of \"", group.patterns[0],
                  "\" gets no parameter, since earlier groups take all that it matches; put it before them"));
    ++number;
  }
  for (const std::string& pattern : training.reported)
    RETURN_IF_ERROR(CheckMatchesParameter(graph, "gradients'", pattern));
  return absl::OkStatus();
}

void AddOutput(Graph& graph, std::string_view name, ValueId value) {
  if (std::ranges::count(graph.outputs, name, &GraphOutput::name) > 0)
    graph.Fail(Invalid("the model has an output \"", name, "\", but training adds one of that name"));
  graph.outputs.push_back({std::string(name), value});
}

void ReportGradients(Graph& graph, const Training& training, const std::vector<ParameterGradient>& gradients,
                     ValueId loss_scale) {
  for (const auto& [variable, gradient] : gradients) {
    const std::string& name = graph.variables[variable].name;
    if (!AnyMatches(training.reported, name)) continue;
    AddOutput(graph, absl::StrCat(kGradientOutputs, name),
              loss_scale == kNoValue ? gradient : ops::Map(graph, ScalarOp::kDiv, {gradient, loss_scale}));
  }
}

}  // namespace

void AddOptimizer(Graph& graph, const Training& training, Precision precision,
                  const std::vector<ParameterGradient>& gradients) {
  graph.origin = {.scope = "optimizer", .role = Role::kUpdate};
  graph.Fail(CheckTraining(graph, training));
  const bool scaled = precision == Precision::kF16;
  if (!graph.status().ok()) return;

  const TensorType counter{DType::kI64, {}};
  const std::string& prefix = training.state_prefix;
  const size_t steps = AddState(graph, prefix + "step", counter);
  // As in PyTorch, a skipped step counts for the schedule, but not for the optimizer.
  const size_t updates = scaled ? AddState(graph, prefix + "updates", counter) : steps;
  std::map<const ParameterGroup*, ValueId> rates;
  const auto add_rate = [&](const ParameterGroup& group) {
    const Schedule schedule = group.schedule.value_or(training.rest.schedule.value_or(Schedule()));
    return rates[&group] = LearningRate(graph, group.lr, schedule, graph.variables[steps].value);
  };
  AddOutput(graph, kLearningRateOutput, add_rate(training.rest));
  for (const ParameterGroup& group : training.groups) add_rate(group);

  const ValueId loss_scale = scaled ? LossScale(graph, training) : kNoValue;
  const Verdict verdict = Judge(graph, gradients, training.max_gradient_norm, loss_scale);
  if (training.reports_norm) AddOutput(graph, kGradientNormOutput, verdict.norm);
  if (training.reports_squares)
    AddOutput(graph, kGradientSquaresOutput, SquaresByName(graph, training, gradients));
  ReportGradients(graph, training, gradients, loss_scale);
  if (scaled) {
    AddOutput(graph, kLossScaleOutput, loss_scale);
    AdaptLossScale(graph, training, verdict.finite);
  }
  if (training.average) AverageStatistics(graph, *training.average, verdict.finite);
  RuleOperands operands{.updates = graph.variables[updates].value, .gradient_norm = verdict.clipped_norm};
  // Not f16, whose range would need scaling.
  if (scaled || precision == Precision::kBf16) operands.product_type = DType::kBF16;
  for (const auto& [variable, gradient] : gradients) {
    const ParameterGroup& group = GroupOf(training, graph.variables[variable].name);
    operands.gradient = gradient;
    operands.lr = rates.at(&group);
    UpdateBuilder(graph, variable, training).Add(group, operands, verdict);
  }
  graph.origin = {.scope = "optimizer", .role = Role::kUpdate};
  Count(graph, steps, kNoValue);
  if (scaled) {
    Count(graph, updates, verdict.finite);
    graph.outputs.push_back({absl::StrCat(kOptimizerPrefix, "updates"), graph.variables[updates].updated});
  }
}

}  // namespace sluice

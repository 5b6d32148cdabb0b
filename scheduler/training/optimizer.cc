#include <algorithm>
#include <limits>
#include <ranges>

#include <map>
#include "core/base/names.h"
#include "core/base/status.h"
#include "core/ops/build.h"
#include "scheduler/training/passes.h"

namespace sluice {
namespace {

using ops::Scalars;

ValueId SumOfSquares(Graph& graph, const std::vector<ParameterGradient>& gradients) {
  ValueId total = ops::Fill(graph, {}, DType::kF32, 0);
  // The last layers' gradients are ready first.
  for (const ParameterGradient& each : std::views::reverse(gradients)) {
    const ValueId squares = ops::Map(graph, ScalarOp::kMul, {each.gradient, each.gradient});
    total = ops::Map(graph, ScalarOp::kAdd, {total, ops::SumAll(graph, squares)});
  }
  return total;
}

// What each update must know of all the gradients together. Either may be kNoValue.
struct Verdict {
  ValueId factor = kNoValue;  // Multiplies them, to undo the loss scale and to clip.
  ValueId finite = kNoValue;  // If false, the step is skipped.
};

// Clips as torch.nn.utils.clip_grad_norm_ does. `loss_scale` may be kNoValue.
Verdict Judge(Graph& graph, const std::vector<ParameterGradient>& gradients, std::optional<double> max_norm,
              ValueId loss_scale) {
  const bool scaled = loss_scale != kNoValue;
  if (!scaled && !max_norm) return {};
  const ValueId squares = SumOfSquares(graph, gradients);
  ValueIds results = ops::MapMany(graph, {squares, loss_scale}, [&](ExprBuilder&, const Scalars& x) {
    Scalar factor = scaled ? 1 / x[1] : x[0].Like(1);
    if (max_norm) {
      const Scalar norm = Apply(ScalarOp::kSqrt, x[0]) * factor;
      factor = factor * Apply(ScalarOp::kMin, *max_norm / (norm + 1e-6), norm.Like(1));
    }
    // Any infinity or NaN among the gradients reaches their sum.
    return scaled ? Scalars{factor, x[0] < std::numeric_limits<double>::infinity()} : Scalars{factor};
  });
  results.resize(2, kNoValue);
  return {results[0], results[1]};
}

size_t AddState(Graph& graph, const std::string& name, const TensorType& type) {
  graph.AddVariable(name, type, Variable::Kind::kOptimizer, Initializer::Constant(0));
  return graph.variables.size() - 1;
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
  UpdateBuilder(Graph& graph, size_t variable, std::string prefix)
      : graph_(graph),
        prefix_(std::move(prefix)),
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
    const std::string start = absl::StrCat(prefix_, state, "/");
    if (state.empty() || state.find('/') != std::string_view::npos || start == kLowBitsPrefix ||
        start == kStatePrefix) {
      graph_.Fail(Invalid("the optimizer calls its state \"", state,
                          "\", but that must be a name without a slash, and not low_bits or state"));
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
  std::string prefix_;
  std::string name_;
  Origin origin_;
  TensorType type_;
  size_t first_;                 // Of its nodes.
  std::vector<Change> changes_;  // The weight's comes first.
};

absl::Status CheckTraining(const Graph& graph, const Training& training) {
  if (const double norm = training.max_gradient_norm.value_or(1); !(norm > 0))
    return Invalid("the gradient norm to clip at is ", norm, ", but must be above 0");
  for (const ParameterGroup& group : training.groups) {
    if (group.patterns.empty()) return Invalid("a group has no patterns");
    for (const std::string& pattern : group.patterns) {
      const auto matches = [&](const Variable& variable) {
        return variable.kind == Variable::Kind::kParameter && NameMatches(pattern, variable.name);
      };
      if (std::ranges::none_of(graph.variables, matches))
        return Invalid("the group's pattern \"", pattern,
                       "\" matches no parameter; it must match whole names, with * for any text");
    }
  }
  return absl::OkStatus();
}

const ParameterGroup& GroupOf(const Training& training, const std::string& parameter) {
  const auto group = std::ranges::find_if(
      training.groups, [&](const ParameterGroup& each) { return AnyMatches(each.patterns, parameter); });
  return group == training.groups.end() ? training.rest : *group;
}

}  // namespace

void AddOptimizer(Graph& graph, const Training& training, Precision precision,
                  const std::vector<ParameterGradient>& gradients) {
  graph.origin = {.scope = "optimizer", .role = Role::kUpdate};
  graph.Fail(CheckTraining(graph, training));
  const auto reserve = [&](std::string_view name, std::string_view what) {
    if (std::ranges::count(graph.outputs, name, &GraphOutput::name) > 0)
      graph.Fail(Invalid("the model has an output \"", name, "\", which is the ", what, "'s name"));
  };
  const bool scaled = precision == Precision::kF16;
  reserve(kLearningRateOutput, "learning rate");
  if (scaled) reserve(kLossScaleOutput, "loss scale");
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
  graph.outputs.push_back({std::string(kLearningRateOutput), add_rate(training.rest)});
  for (const ParameterGroup& group : training.groups) add_rate(group);

  const Verdict verdict =
      Judge(graph, gradients, training.max_gradient_norm, scaled ? LossScale(graph, training) : kNoValue);
  if (scaled) AdaptLossScale(graph, training, verdict.finite);
  for (const auto& [variable, gradient] : gradients) {
    const ParameterGroup& group = GroupOf(training, graph.variables[variable].name);
    UpdateBuilder(graph, variable, prefix)
        .Add(group, {.gradient = gradient, .lr = rates.at(&group), .updates = graph.variables[updates].value},
             verdict);
  }
  graph.origin = {.scope = "optimizer", .role = Role::kUpdate};
  Count(graph, steps, kNoValue);
  if (scaled) {
    Count(graph, updates, verdict.finite);
    graph.outputs.push_back({absl::StrCat(kOptimizerPrefix, "updates"), graph.variables[updates].updated});
  }
}

}  // namespace sluice

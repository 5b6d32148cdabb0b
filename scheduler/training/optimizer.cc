#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>
#include <ranges>

#include "core/base/names.h"
#include "core/base/status.h"
#include "core/ops/build.h"
#include "scheduler/training/passes.h"

namespace sluice {
namespace {

using ops::Scalars;

absl::Status AtLeast(std::string_view name, double value, double least) {
  if (!std::isfinite(value)) return Invalid(name, " is ", value, ", but must be finite and at least ", least);
  if (value >= least) return absl::OkStatus();
  return Invalid(name, " is ", value, ", but must be at least ", least);
}

absl::Status AtLeast(std::string_view name, int64_t value, double least) {
  return AtLeast(name, static_cast<double>(value), least);
}

absl::Status Fraction(std::string_view name, double value) {
  if (value >= 0 && value < 1) return absl::OkStatus();
  return Invalid(name, " is ", value, ", but must be at least 0 and below 1");
}

absl::Status Check(const Sgd& sgd) {
  if (sgd.nesterov && sgd.momentum == 0) return Invalid("nesterov needs a momentum above 0");
  return AtLeast("momentum", sgd.momentum, 0);
}

absl::Status Check(const AdamW& adam) {
  RETURN_IF_ERROR(Fraction("beta1", adam.beta1));
  RETURN_IF_ERROR(Fraction("beta2", adam.beta2));
  return AtLeast("eps", adam.eps, 0);
}

absl::Status Check(const ConstantSchedule& /*schedule*/) { return absl::OkStatus(); }

absl::Status Check(const CosineSchedule& cosine) {
  RETURN_IF_ERROR(AtLeast("total_steps", cosine.total_steps, 1));
  return AtLeast("min_lr", cosine.min_lr, 0);
}

absl::Status Check(const StepSchedule& step) {
  RETURN_IF_ERROR(AtLeast("step_size", step.step_size, 1));
  return AtLeast("gamma", step.gamma, 0);
}

absl::Status Check(const Training& training) {
  RETURN_IF_ERROR(std::visit(
      [](const auto& optimizer) {
        RETURN_IF_ERROR(AtLeast("lr", optimizer.lr, 0));
        RETURN_IF_ERROR(AtLeast("weight_decay", optimizer.weight_decay, 0));
        return Check(optimizer);
      },
      training.optimizer));
  RETURN_IF_ERROR(std::visit(
      [](const auto& schedule) {
        RETURN_IF_ERROR(AtLeast("warmup_steps", schedule.warmup_steps, 0));
        return Check(schedule);
      },
      training.schedule));
  if (const double norm = training.max_gradient_norm.value_or(1); !(norm > 0)) {
    return Invalid("the gradient norm to clip at is ", norm, ", but must be above 0");
  }
  return absl::OkStatus();
}

// The learning rate after warm-up, given the updates made as an i64.
Scalar RateAt(Scalar step, double peak, const ConstantSchedule& /*schedule*/) {
  return step.builder->Constant(peak, DType::kF32);
}

Scalar RateAt(Scalar step, double peak, const CosineSchedule& cosine) {
  const auto length = static_cast<double>(std::max<int64_t>(cosine.total_steps - cosine.warmup_steps, 1));
  const Scalar progress = Cast(step - static_cast<double>(cosine.warmup_steps), DType::kF32) / length;
  // (1 + cos x) / 2 written as a square, which keeps its precision near the end.
  const Scalar left = Apply(ScalarOp::kMax, 1 - progress, progress.Like(0));
  const Scalar root = Apply(ScalarOp::kSin, left * (std::numbers::pi / 2));
  return cosine.min_lr + (peak - cosine.min_lr) * root * root;
}

Scalar RateAt(Scalar step, double peak, const StepSchedule& schedule) {
  const Scalar drops = Cast(step / static_cast<double>(schedule.step_size), DType::kF32);
  return peak * Apply(ScalarOp::kPow, drops.Like(schedule.gamma), drops);
}

ValueId LearningRate(Graph& graph, const Training& training, ValueId step) {
  const double peak = std::visit([](const auto& optimizer) { return optimizer.lr; }, training.optimizer);
  return ops::Map(graph, {step}, [&](const Scalars& x) {
    return std::visit(
        [&](const auto& schedule) {
          const Scalar rate = RateAt(x[0], peak, schedule);
          if (schedule.warmup_steps == 0) return rate;
          const auto warmup = static_cast<double>(schedule.warmup_steps);
          return Select(x[0] < warmup, Cast(x[0] + 1, DType::kF32) * (peak / warmup), rate);
        },
        training.schedule);
  });
}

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

// An optimizer: scalars computed once a step, the names of its state for each parameter, and a formula
// from (gradient, scalars, {weight, state...}) to the next {weight, state...}.
struct UpdateRule {
  ValueIds scalars;
  std::vector<std::string> state;
  std::function<Scalars(Scalar gradient, const Scalars& scalars, const Scalars& variables)> formula;
};

UpdateRule RuleFor(Graph& /*graph*/, const Sgd& sgd, ValueId /*step*/, ValueId rate) {
  UpdateRule rule{.scalars = {rate}};
  if (sgd.momentum != 0) rule.state = {"momentum"};
  rule.formula = [sgd](Scalar gradient, const Scalars& scalars, const Scalars& variables) -> Scalars {
    const Scalar weight = variables[0];
    if (sgd.weight_decay != 0) gradient = gradient + sgd.weight_decay * weight;
    if (sgd.momentum == 0) return {weight - scalars[0] * gradient};
    const Scalar momentum = sgd.momentum * variables[1] + gradient;
    return {weight - scalars[0] * (sgd.nesterov ? gradient + sgd.momentum * momentum : momentum), momentum};
  };
  return rule;
}

UpdateRule RuleFor(Graph& graph, const AdamW& adam, ValueId step, ValueId rate) {
  UpdateRule rule{.state = {"exp_avg", "exp_avg_sq"}};
  rule.scalars = ops::MapMany(graph, {step, rate}, [&](ExprBuilder&, const Scalars& x) -> Scalars {
    // 1 - beta^t, without the cancellation that f32 would suffer for a beta near 1.
    const auto correction = [&](double beta) {
      return -Apply(ScalarOp::kExpm1, Cast(x[0] + 1, DType::kF32) * std::log(beta));
    };
    return {1 - x[1] * adam.weight_decay, x[1] / correction(adam.beta1),
            1 / Apply(ScalarOp::kSqrt, correction(adam.beta2))};
  });
  rule.formula = [adam](Scalar gradient, const Scalars& scalars, const Scalars& variables) -> Scalars {
    const Scalar mean = adam.beta1 * variables[1] + (1 - adam.beta1) * gradient;
    const Scalar square = adam.beta2 * variables[2] + (1 - adam.beta2) * gradient * gradient;
    const Scalar denominator = Apply(ScalarOp::kSqrt, square) * scalars[2] + adam.eps;
    return {variables[0] * scalars[0] - scalars[1] * mean / denominator, mean, square};
  };
  return rule;
}

size_t AddState(Graph& graph, const std::string& name, const TensorType& type) {
  graph.AddVariable(std::string(kOptimizerPrefix) + name, type, Variable::Kind::kOptimizer,
                    Initializer::Constant(0));
  return graph.variables.size() - 1;
}

// Adds 1 to a counter, if `condition` holds or is kNoValue. After its readers, so that it works in place.
void Count(Graph& graph, size_t counter, ValueId condition) {
  const ValueId count = graph.variables[counter].value;
  graph.variables[counter].updated = ops::Map(graph, {count, condition}, [&](const Scalars& x) {
    return condition == kNoValue ? x[0] + 1 : Select(x[1], x[0] + 1, x[0]);
  });
}

// One node, so that the weight and its state are each read and written once.
void AddUpdate(Graph& graph, const UpdateRule& rule, const ParameterGradient& gradient,
               const Verdict& verdict) {
  const Variable parameter = graph.variables[gradient.variable];
  graph.origin.scope = parameter.name;
  std::vector<size_t> variables{gradient.variable};
  for (const std::string& state : rule.state) {
    variables.push_back(
        AddState(graph, absl::StrCat(state, "/", parameter.name), graph.type(parameter.value)));
  }
  ValueIds inputs{gradient.gradient, verdict.factor, verdict.finite};
  inputs.insert(inputs.end(), rule.scalars.begin(), rule.scalars.end());
  for (const size_t variable : variables) inputs.push_back(graph.variables[variable].value);
  const ValueIds updated = ops::MapMany(graph, inputs, [&](ExprBuilder&, const Scalars& x) {
    const auto old = x.end() - std::ssize(variables);
    Scalars next =
        rule.formula(verdict.factor == kNoValue ? x[0] : x[0] * x[1], {x.begin() + 3, old}, {old, x.end()});
    for (int i = 0; verdict.finite != kNoValue && i < std::ssize(next); ++i)
      next[i] = Select(x[2], next[i], old[i]);
    return next;
  });
  for (size_t i = 0; i < variables.size(); ++i) graph.variables[variables[i]].updated = updated[i];
}

}  // namespace

void AddOptimizer(Graph& graph, const Training& training, Precision precision,
                  const std::vector<ParameterGradient>& gradients) {
  graph.origin = {.scope = "optimizer", .role = Role::kUpdate};
  graph.Fail(Check(training));
  const auto reserve = [&](std::string_view name, std::string_view what) {
    if (std::ranges::count(graph.outputs, name, &GraphOutput::name) > 0)
      graph.Fail(Invalid("the model has an output \"", name, "\", which is the ", what, "'s name"));
  };
  const bool scaled = precision == Precision::kF16;
  reserve(kLearningRateOutput, "learning rate");
  if (scaled) reserve(kLossScaleOutput, "loss scale");
  if (!graph.status().ok()) return;

  const TensorType counter{DType::kI64, {}};
  const size_t steps = AddState(graph, "step", counter);
  // As in PyTorch, a skipped step counts for the schedule, but not for the optimizer.
  const size_t updates = scaled ? AddState(graph, "updates", counter) : steps;
  const ValueId rate = LearningRate(graph, training, graph.variables[steps].value);
  graph.outputs.push_back({std::string(kLearningRateOutput), rate});
  const UpdateRule rule = std::visit(
      [&](const auto& optimizer) { return RuleFor(graph, optimizer, graph.variables[updates].value, rate); },
      training.optimizer);
  Count(graph, steps, kNoValue);

  const Verdict verdict =
      Judge(graph, gradients, training.max_gradient_norm, scaled ? LossScale(graph) : kNoValue);
  if (scaled) {
    Count(graph, updates, verdict.finite);
    graph.outputs.push_back({graph.variables[updates].name, graph.variables[updates].updated});
    AdaptLossScale(graph, verdict.finite);
  }
  for (const ParameterGradient& gradient : gradients) AddUpdate(graph, rule, gradient, verdict);
}

}  // namespace sluice

// The learning rate, as a node that reads the step count.
#include <algorithm>
#include <numbers>

#include "core/base/status.h"
#include "core/ops/build.h"
#include "scheduler/training/passes.h"

namespace sluice {
namespace {

absl::Status CheckSteps(std::string_view name, int64_t steps, double least) {
  return CheckSetting(name, static_cast<double>(steps), least);
}

absl::Status CheckSchedule(const ConstantSchedule& /*schedule*/) { return absl::OkStatus(); }

absl::Status CheckSchedule(const CosineSchedule& cosine) {
  RETURN_IF_ERROR(CheckSteps("total_steps", cosine.total_steps, 1));
  return CheckSetting("min_lr", cosine.min_lr, 0);
}

absl::Status CheckSchedule(const StepSchedule& step) {
  RETURN_IF_ERROR(CheckSteps("step_size", step.step_size, 1));
  return CheckSetting("gamma", step.gamma, 0);
}

absl::Status CheckSchedule(const WsdSchedule& wsd) {
  RETURN_IF_ERROR(CheckSteps("decay_steps", wsd.decay_steps, 1));
  if (wsd.decay_steps > wsd.total_steps || wsd.warmup_steps > wsd.total_steps - wsd.decay_steps) {
    return Invalid("total_steps is ", wsd.total_steps, ", but must have room for ", wsd.warmup_steps,
                   " steps of warm-up and ", wsd.decay_steps, " of decay");
  }
  return CheckSetting("min_lr", wsd.min_lr, 0);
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

Scalar RateAt(Scalar step, double peak, const WsdSchedule& wsd) {
  const Scalar left =
      Cast(static_cast<double>(wsd.total_steps) - step, DType::kF32) / static_cast<double>(wsd.decay_steps);
  const Scalar share = Apply(ScalarOp::kMin, Apply(ScalarOp::kMax, left, left.Like(0)), left.Like(1));
  return wsd.min_lr + (peak - wsd.min_lr) * share;
}

template <typename Kind>
ValueId RateBy(Graph& graph, double peak, const Kind& kind, ValueId step) {
  graph.Fail(CheckSteps("warmup_steps", kind.warmup_steps, 0));
  graph.Fail(CheckSchedule(kind));
  return ops::Map(graph, {step}, [&](const ops::Scalars& x) {
    const Scalar rate = RateAt(x[0], peak, kind);
    if (kind.warmup_steps == 0) return rate;
    const auto warmup = static_cast<double>(kind.warmup_steps);
    return Select(x[0] < warmup, Cast(x[0] + 1, DType::kF32) * (peak / warmup), rate);
  });
}

ValueId RateBy(Graph& graph, double peak, const LinearSchedule& linear, ValueId step) {
  graph.Fail(CheckSteps("warmup_steps", linear.warmup_steps, 0));
  graph.Fail(CheckSetting("total_steps", static_cast<double>(linear.total_steps),
                          static_cast<double>(linear.warmup_steps) + 1));
  if (!graph.status().ok()) return kNoValue;
  return RateBy(graph, peak,
                WsdSchedule{linear.total_steps, linear.total_steps - linear.warmup_steps, linear.warmup_steps,
                            linear.min_lr},
                step);
}

ValueId RateBy(Graph& graph, double peak, const GivenSchedule& given, ValueId /*step*/) {
  const auto input = std::ranges::find(graph.inputs, given.input, &GraphInput::name);
  if (input == graph.inputs.end() || graph.type(input->value) != TensorType{DType::kF32, {}}) {
    graph.Fail(
        Invalid("the schedule's input \"", given.input, "\" must be an f32 scalar; leave it undeclared"));
    return kNoValue;
  }
  return ops::Map(graph, {input->value}, [&](const ops::Scalars& x) { return x[0] * peak; });
}

}  // namespace

ValueId LearningRate(Graph& graph, double peak, const Schedule& schedule, ValueId step) {
  graph.Fail(CheckSetting("lr", peak, 0));
  return std::visit([&](const auto& kind) { return RateBy(graph, peak, kind, step); }, schedule);
}

}  // namespace sluice

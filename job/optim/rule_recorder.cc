#include "job/optim/rule_recorder.h"

#include <cmath>

#include "core/base/status.h"
#include "core/ops/build.h"
#include "job/record/recorder.h"

namespace sluice {

Value Update::State(std::string_view name) const { return Recorder::Current().Wrap(operands_->state(name)); }

Value Update::Assign(std::string_view name, Value value) const {
  operands_->assign(name, Recorder::Current().Id(value));
  return value;
}

// Without the cancellation that f32 would suffer for a beta near 1.
Value Update::BiasCorrection(double beta) const {
  return -Expm1(Cast(updates + 1, DType::kF32) * std::log(beta));
}

Value Update::Product(Value a, Value b, bool transpose_a, bool transpose_b) const {
  Recorder& recorder = Recorder::Current();
  const auto narrow = [&](Value x) {
    return ops::Convert(recorder.graph(), recorder.Id(x), operands_->product_type);
  };
  const ValueId product = ops::MatMul(recorder.graph(), narrow(a), narrow(b), transpose_a, transpose_b);
  return recorder.Wrap(ops::Convert(recorder.graph(), product, DType::kF32));
}

void Update::Check(std::string_view setting, double value, double below) const {
  if (const absl::Status status = CheckSetting(setting, value, 0, below); !status.ok())
    Fail(status.message());
}

void Update::Fail(std::string_view message) const { Recorder::At(weight, Caller()).Refuse(message); }

ParameterGroup RuleRecorder::GroupOf(const Optimizer& optimizer, const std::optional<Schedule>& schedule) {
  const auto rule = [next_weight = optimizer.next_weight_](Graph& graph, const RuleOperands& operands) {
    return Recorder::Extend(graph, [&](Recorder& recorder) {
      Update update;
      update.weight = recorder.Wrap(operands.weight);
      update.gradient = recorder.Wrap(operands.gradient);
      update.lr = recorder.Wrap(operands.lr);
      update.updates = recorder.Wrap(operands.updates);
      update.gradient_norm = recorder.Wrap(operands.gradient_norm);
      update.operands_ = &operands;
      return next_weight(update);
    });
  };
  return {.lr = optimizer.lr_, .schedule = schedule, .rule = rule};
}

}  // namespace sluice

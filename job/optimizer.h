// Optimizers are rules written with the ops of job/ops.h, on whole tensors as a model is. core/optimizer.h
// has the stock ones, which show how.
#pragma once

#include <concepts>
#include <functional>
#include <limits>
#include <string_view>

#include "core/optimizer.h"
#include "job/ops.h"

namespace sluice {

// What a rule gets for one weight.
class Update {
 public:
  Value weight;         // In f32, however it is stored.
  Value gradient;       // Over the whole batch, and clipped.
  Value lr;             // A scalar, as the schedule has it.
  Value updates;        // An i64 scalar: the number made before this one.
  Value gradient_norm;  // A scalar: the 2-norm of all the step's gradients together, after clipping.

  // A tensor like the weight, which lasts from step to step and begins as zeros.
  Value State(std::string_view name) const;
  // Gives such a tensor its next value, which this and State then return.
  Value Assign(std::string_view name, Value value) const;
  // 1 - beta^t, in update number t from 1.
  Value BiasCorrection(double beta) const;

  // Of two f32 matrices, either of which may be transposed. In a 16-bit job they are first rounded to bf16.
  Value Product(Value a, Value b, bool transpose_a = false, bool transpose_b = false) const;

  // These make Compile fail: if a setting is negative or not below its bound, or with a message.
  void Check(std::string_view setting, double value,
             double below = std::numeric_limits<double>::infinity()) const;
  void Fail(std::string_view message) const;

 private:
  friend class RuleRecorder;
  Update() = default;

  const struct RuleOperands* operands_ = nullptr;
};

template <typename T>
concept UpdateRule = requires(const T& rule, const Update& update) {
  { rule.lr } -> std::convertible_to<double>;
  { rule.NextWeight(update) } -> std::convertible_to<Value>;
};

// Any such rule. Its elementwise steps become one kernel; its sums and products get their collectives as a
// model's do.
class Optimizer {
 public:
  Optimizer() : Optimizer(Sgd()) {}
  template <UpdateRule Rule>
  Optimizer(Rule rule)  // NOLINT(google-explicit-constructor): a rule is an optimizer.
      : lr_(rule.lr), next_weight_([rule](const Update& update) { return rule.NextWeight(update); }) {}

 private:
  friend class RuleRecorder;

  double lr_;
  std::function<Value(const Update&)> next_weight_;
};

}  // namespace sluice

// The loss `dice`.
#include "job/nn/figures.h"
#include "job/nn/losses.h"
#include "job/setup/objective.h"

namespace sluice {
namespace {

Outputs MeasureDice(const Objective::Operands& x) {
  Outputs outputs =
      x.target.shape() == x.output.shape()
          ? BinaryClassification(x.scope, x.output, x.target, {x.ignore(), x.class_axis})
          : Classification(x.scope, x.output, x.target, {.ignore = x.ignore(), .class_axis = x.class_axis});
  // It is a mean over samples, although the others count pixels.
  outputs[std::string(kLoss) + kCountSuffix] = x.scope.Constant(Tensor::Of<int64_t>({}, {x.output.dim(0)}));
  outputs[kLoss] = Dice(x.output, x.target, {x.ignore(), x.class_axis});
  return outputs;
}

const bool kDiceIsKnown = RegisterObjective({config::LossTerm::DICE,
                                             {.labels = true, .dense = true, .binary = true},
                                             {"target", "ignore"},
                                             MeasureDice});

}  // namespace
}  // namespace sluice

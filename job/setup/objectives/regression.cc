// The losses `mse`, `l1` and `huber`.
#include "job/nn/figures.h"
#include "job/nn/losses.h"
#include "job/setup/objective.h"

namespace sluice {
namespace {

Outputs MeasureSquaredError(const Objective::Operands& x) {
  return {{kLoss, MeanSquaredError(x.output, x.target)}};
}
Outputs MeasureAbsoluteError(const Objective::Operands& x) {
  return {{kLoss, MeanAbsoluteError(x.output, x.target)}};
}
Outputs MeasureHuber(const Objective::Operands& x) {
  return {{kLoss, Huber(x.output, x.target, x.keys.delta())}};
}

const bool kMseIsKnown =
    RegisterObjective({config::LossTerm::MSE, {.dense = true}, {"target"}, MeasureSquaredError});
const bool kL1IsKnown =
    RegisterObjective({config::LossTerm::L1, {.dense = true}, {"target"}, MeasureAbsoluteError});
const bool kHuberIsKnown =
    RegisterObjective({config::LossTerm::HUBER, {.dense = true}, {"target", "delta"}, MeasureHuber});

}  // namespace
}  // namespace sluice

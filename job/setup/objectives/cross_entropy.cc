// The loss `cross_entropy`.
#include "job/nn/losses.h"
#include "job/setup/objective.h"

namespace sluice {
namespace {

Outputs MeasureCrossEntropy(const Objective::Operands& x) {
  return Classification(x.scope, x.output, x.target,
                        {.label_smoothing = x.label_smoothing,
                         .class_weights = {x.keys.class_weights().begin(), x.keys.class_weights().end()},
                         .ignore = x.ignore(),
                         .class_axis = x.class_axis});
}

const bool kCrossEntropyIsKnown = RegisterObjective({config::LossTerm::CROSS_ENTROPY,
                                                     {.labels = true, .dense = true},
                                                     {"target", "ignore", "class_weights"},
                                                     MeasureCrossEntropy});

}  // namespace
}  // namespace sluice

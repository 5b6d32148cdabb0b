// The loss `bce`.
#include "job/nn/losses.h"
#include "job/setup/objective.h"

namespace sluice {
namespace {

Outputs MeasureBinaryCrossEntropy(const Objective::Operands& x) {
  // Only a single channel is known to be one.
  const bool masks = x.class_axis == 1 && x.output.shape().size() > 3;
  return BinaryClassification(x.scope, x.output, x.target,
                              {x.ignore(), masks ? std::optional(x.class_axis) : std::nullopt});
}

const bool kBceIsKnown = RegisterObjective({config::LossTerm::BCE,
                                            {.dense = true, .binary = true},
                                            {"target", "ignore"},
                                            MeasureBinaryCrossEntropy});

}  // namespace
}  // namespace sluice

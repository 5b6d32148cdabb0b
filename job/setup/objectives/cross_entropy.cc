// `loss: cross_entropy`
#include "job/nn/losses.h"
#include "job/setup/objective.h"

namespace sluice {
namespace {

Outputs MeasureCrossEntropy(const config::Job& job, Value logits, Value target, bool training) {
  if (training) return {{kLoss, CrossEntropy(logits, target, {.label_smoothing = job.label_smoothing()})}};
  return {{kLoss, CrossEntropy(logits, target)},
          {kCount, CountTargets(target)},
          {kCorrect, CountCorrect(logits, target)}};
}

const bool kCrossEntropyIsKnown =
    RegisterObjective({config::Job::CROSS_ENTROPY, /*classifies=*/true, MeasureCrossEntropy});

}  // namespace
}  // namespace sluice

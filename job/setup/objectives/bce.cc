// The loss `bce`.
#include "job/nn/figures.h"
#include "job/nn/losses.h"
#include "job/ops.h"
#include "job/setup/objective.h"

namespace sluice {
namespace {

Outputs MeasureBinaryCrossEntropy(const Objective::Operands& x) {
  if (IsFloat(x.target.dtype()) && !x.ignore()) return {{kLoss, BinaryCrossEntropy(x.output, x.target)}};
  // An element that is ignored becomes a sure no, whose loss is 0.
  constexpr double kSureNo = -200;
  const Value target = Cast(x.target, DType::kF32);
  const Value marked =
      Where(Equal(target, static_cast<double>(x.ignore().value_or(kIgnoredTarget))), kIgnoredTarget, target);
  const Value ignored = Equal(marked, kIgnoredTarget);
  const Value count = CountTargets(marked);
  const Value mean = BinaryCrossEntropy(Where(ignored, kSureNo, x.output), Where(ignored, 0, target));
  return {{kLoss, mean * (static_cast<double>(ElementCount(target.shape())) / Maximum(count, 1))},
          {kCount, count}};
}

const bool kBceIsKnown = RegisterObjective({config::LossTerm::BCE,
                                            {.dense = true, .binary = true},
                                            {"target", "ignore"},
                                            MeasureBinaryCrossEntropy});

}  // namespace
}  // namespace sluice

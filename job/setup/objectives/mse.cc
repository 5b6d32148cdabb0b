// `loss: mse`
#include "job/nn/losses.h"
#include "job/setup/objective.h"

namespace sluice {
namespace {

Outputs MeasureSquaredError(const config::Job& /*job*/, Value output, Value target, bool /*training*/) {
  return {{kLoss, MeanSquaredError(output, target)}};
}

const bool kMseIsKnown = RegisterObjective({config::Job::MSE, /*classifies=*/false, MeasureSquaredError});

}  // namespace
}  // namespace sluice

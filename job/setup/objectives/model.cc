// The loss `model`: the mean of an output.
#include "job/nn/figures.h"
#include "job/ops.h"
#include "job/setup/objective.h"

namespace sluice {
namespace {

Outputs MeasureOutput(const Objective::Operands& x) { return {{kLoss, Mean(x.output)}}; }

const bool kModelIsKnown = RegisterObjective({config::LossTerm::MODEL, {}, {}, MeasureOutput});

}  // namespace
}  // namespace sluice

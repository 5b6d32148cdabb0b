// What a plan costs, and how it reads.
#pragma once

#include <cstdint>
#include <string>

#include "core/plan.h"
#include "core/target.h"

namespace sluice {

// For one step.
struct PlanCost {
  int64_t kernels = 0;
  int64_t collectives = 0;
  double seconds = 0;  // Predicted from the Target's rates, with the lanes overlapping.
};
PlanCost EstimateCost(const Plan& plan, const Target& target);

// The actors and their instructions, a line each.
std::string ToString(const Plan& plan);

}  // namespace sluice

// Proves a plan safe from what it says alone. Shares no logic with the passes, whose faults it is to catch.
#pragma once

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "core/plan.h"

namespace sluice {

// No deadlock; every access within its space; and, however the lanes interleave, every read sees the value
// that it names.
absl::Status CheckPlan(const Plan& plan);

// A line for each collective, in order. Since a rank issues them all from one lane, ranks whose plans pass
// CheckPlan and have equal lists cannot deadlock each other either.
std::vector<std::string> ListCollectives(const Plan& plan);
absl::Status CheckCollectivesMatch(const Plan& a, const Plan& b);

}  // namespace sluice

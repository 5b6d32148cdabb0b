// Proves a plan safe from what it says alone. Shares no logic with the passes, whose faults it is to catch.
#pragma once

#include "absl/status/status.h"
#include "core/plan/plan.h"

namespace sluice {

// No deadlock, if the other ranks do their part (see conversation.h); every access within its space; and,
// however the lanes interleave, every read sees the value that it names.
absl::Status CheckPlan(const Plan& plan);

}  // namespace sluice

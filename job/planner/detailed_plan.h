// More of a plan than the public API shows.
#pragma once

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "job/builder.h"
#include "job/planner/search.h"

namespace sluice {

struct DetailedPlan {
  PlanSummary summary;
  Appraisal appraisal;  // With its plans.
  Rates rates;
};

// `plan` calls JobBuilder::Plan, on this thread. In planner.cc.
absl::StatusOr<DetailedPlan> PlanInDetail(absl::FunctionRef<absl::StatusOr<PlanSummary>()> plan);

}  // namespace sluice

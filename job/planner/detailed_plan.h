// More of a plan than the public API shows.
#pragma once

#include "absl/status/statusor.h"
#include "job/builder.h"
#include "job/planner/search.h"

namespace sluice {

struct DetailedPlan {
  PlanSummary summary;
  Appraisal appraisal;
  Rates rates;
};

// With `keep_plans` the appraisal has its ranks' plans. In planner.cc.
absl::StatusOr<DetailedPlan> PlanInDetail(const JobSpec& spec, int ranks, bool keep_plans);

}  // namespace sluice

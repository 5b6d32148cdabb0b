// `sluice plan --html`: a plan as one web page, which has no scripts and loads nothing.
#pragma once

#include <string>
#include <string_view>

#include "job/planner/detailed_plan.h"

namespace sluice {

std::string PlanPage(std::string_view title, const DetailedPlan& plan);

}  // namespace sluice

// One rank's predicted step in detail: when each instruction runs, and how much of the arena is in use.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "core/backend/target.h"
#include "core/plan/plan.h"

namespace sluice {

// Times are seconds from the start of the step.
struct Forecast {
  struct Run {
    int actor = 0;
    const plan::Instruction* instruction = nullptr;
    double begin = 0;
    double end = 0;
  };
  // Holds until the next.
  struct Level {
    double time = 0;
    int64_t bytes = 0;
  };

  std::vector<Run> runs;     // In the plan's order.
  std::vector<Level> arena;  // The first is at time 0.
};

// `starts` are those of the actors, from SimulateStep. The result points into the plan.
Forecast ForecastStep(const Plan& plan, const Rates& rates, std::span<const double> starts);

}  // namespace sluice

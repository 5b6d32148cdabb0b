// The figures of a plan's page, as HTML. Their classes are styled in plan_page.cc.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "job/planner/search.h"
#include "scheduler/cost/forecast.h"

namespace sluice {

// The first rank of a pipeline stage, which stands for the others.
struct StageView {
  std::string name;  // "stage 2", or empty if there is only one.
  const Appraisal::Stage& stage;
  std::span<const double> starts;  // Of its actors.
  Forecast forecast;
};

// ---- actor_graph.cc

// A CSS class.
std::string_view ColourOf(const plan::Actor& actor);
// Plain text, of a few lines.
std::string DescribeActor(const Appraisal::Stage& stage, int index);
std::string ActorGraph(const StageView& view);

// ---- step_charts.cc. Both show all stages on one axis, that of a step of so many seconds.

std::string TimelineChart(std::span<const StageView> stages, double seconds);
std::string MemoryChart(std::span<const StageView> stages, double seconds);

// ---- layer_table.cc

std::string LayerTable(std::span<const StageView> stages);

}  // namespace sluice

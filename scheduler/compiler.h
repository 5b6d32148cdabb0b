// Runs the passes in order, with the verifier between them.
#pragma once

#include "absl/status/statusor.h"
#include "core/graph/graph.h"
#include "core/plan/plan.h"
#include "scheduler/options.h"

namespace sluice {

// From a model's forward graph to the whole step, placed on the mesh. The same on every rank. Adds the
// variables that `homes` does not have yet.
absl::StatusOr<Graph> CompileGlobal(Graph graph, const CompileOptions& options, VariableHomes& homes);

// From that to one rank's checked plan. Adds the variables that `variable_layouts` does not have yet.
absl::StatusOr<Plan> CompileRank(Graph graph, const CompileOptions& options, int rank,
                                 VariableLayouts& variable_layouts);

}  // namespace sluice

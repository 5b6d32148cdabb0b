// The passes that make and complete a Plan.
#pragma once

#include "core/graph.h"
#include "core/plan.h"
#include "core/target.h"

namespace sluice {

// Cuts an ordered graph into actors. Buffers get their spaces and sizes, but no offsets yet.
Plan MakeTasks(const Graph& graph, const Target& target, int rank);

// Gives each buffer an offset. With `reuse`, buffers that are never alive together share memory, and
// kernels work in place where they can.
void PlanMemory(Plan& plan, bool reuse);

}  // namespace sluice

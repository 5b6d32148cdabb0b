// The passes that make and complete a Plan.
#pragma once

#include <cstdint>
#include <vector>

#include "core/backend/target.h"
#include "core/graph/graph.h"
#include "core/plan/plan.h"

namespace sluice {

// Cuts an ordered graph into actors. Buffers get their spaces and sizes, but no offsets yet.
Plan MakeTasks(const Graph& graph, const Target& target, const Mesh& mesh, int rank);

// Gives each buffer an offset. With `reuse`, buffers that are never alive together share memory, and
// kernels work in place where they can.
void PlanMemory(Plan& plan, bool reuse);

struct Lifetime {
  int64_t bytes = 0;
  int first = 0;  // Both included.
  int last = 0;
};
// Offsets for the blocks: largest first, each in the lowest gap among those that are alive with it. In
// lifetimes.cc.
std::vector<int64_t> PackLifetimes(const std::vector<Lifetime>& blocks);

}  // namespace sluice

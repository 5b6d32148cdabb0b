// The order of a step's work over stages and micro-batches.
#pragma once

#include <vector>

#include "core/graph/graph.h"

namespace sluice {

// A node's run for one micro-batch, or its only run.
struct Instance {
  int node = 0;
  int micro_batch = 0;
};

// Whether a placed node runs for each micro-batch.
bool Repeats(const Graph& graph, const Node& node);
// Whether it adds up the micro-batches: its output is complete after its last run.
bool Accumulates(const Graph& graph, const Node& node);

// What one stage runs, in one-forward-one-backward order. Every stage has its transfers in the same order as
// every other, so none waits for ever. What belongs to no stage is left out, unless it should start early.
std::vector<Instance> ScheduleStage(const Graph& graph, const Mesh& mesh, int stage);

}  // namespace sluice

// Checks the indices that a step computes. All checks end in one number, which leaves the device with the
// step's outputs, so no kernel waits for the host.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "core/graph/graph.h"

namespace sluice {

// Adds the nodes that hold `indices` to `rule`, and the rule to the graph's.
void AddIndexCheck(Graph& graph, ValueId indices, IndexRule rule);

// If the graph has rules, adds the output that tells of the first one that is broken.
void AddIndexVerdict(Graph& graph);
// Makes that output the last again, after passes have added theirs.
void MoveIndexVerdictLast(Graph& graph);

// The error that a step's outputs tell of, if any.
absl::Status ReadIndexVerdict(const std::vector<IndexRule>& rules, std::span<void* const> outputs);

// "classes are 0 to 9, or -100 for none"
std::string ClassesAllowed(int64_t classes);

}  // namespace sluice

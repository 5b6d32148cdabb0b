// The check that runs after each pass.
#pragma once

#include "absl/status/status.h"
#include "core/graph/graph.h"

namespace sluice {

// Checks what every pass must leave true: single assignment, order, shape rules and rates.
absl::Status Verify(const Graph& graph);

}  // namespace sluice

// Mixed precision.
#pragma once

#include <string>

#include "core/graph.h"
#include "scheduler/options.h"

namespace sluice {

// On the forward graph: casts the operands of each op as its PrecisionClass asks.
void LowerPrecision(Graph& graph, const CompileOptions& options);

// What the user should know about this precision on this target, or nothing.
std::string PrecisionNotice(Precision precision, const Target& target);

}  // namespace sluice

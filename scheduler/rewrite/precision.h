// Mixed precision.
#pragma once

#include <string>

#include "core/backend/expr.h"
#include "core/graph/graph.h"
#include "scheduler/options.h"

namespace sluice {

// On the forward graph: casts the operands of each op as its PrecisionClass asks.
void LowerPrecision(Graph& graph, const CompileOptions& options);

// What the user should know about this precision on this target, or nothing.
std::string PrecisionNotice(Precision precision, const Target& target);

// The operand of a node that does nothing but change one float type into another, or kNoValue.
ValueId SourceOfCast(const Graph& graph, const Node& node);

// Leaves no lasting f32 copy of a matrix that is stored in 16 bits and that the step does not change. In
// stored_weights.cc.
void ReadWeightsAsStored(Graph& graph, const Target& target);

// Whether a result may be far larger than its operands, or needs more digits than they had.
bool NeedsRange(const Expr& expr);

}  // namespace sluice

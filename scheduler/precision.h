// Mixed precision, and the loss scaling that f16 needs.
#pragma once

#include <string>
#include <string_view>

#include "core/graph.h"
#include "scheduler/options.h"

namespace sluice {

// On the forward graph: casts the operands of each op as its PrecisionClass asks.
void LowerPrecision(Graph& graph, const CompileOptions& options);

// What the user should know about this precision on this target, or nothing.
std::string PrecisionNotice(Precision precision, const Target& target);

// The operand of a node that does nothing but change one float type into another, or kNoValue.
ValueId SourceOfCast(const Graph& graph, const Node& node);

// ---- loss_scaling.cc

// The output that training in f16 adds: the scale that the step used.
inline constexpr std::string_view kLossScaleOutput = "loss_scale";

// The f32 scalar that the backward pass starts from. The first call adds its variable.
ValueId LossScale(Graph& graph);

// Given the bool scalar that says whether all gradients are finite: gives the scale its next value, and
// makes the model's statistics keep theirs if not.
void AdaptLossScale(Graph& graph, ValueId finite);

// Where the Target's results vary, asks for the same bits from the products that several ranks compute, or in
// a deterministic job from all. For a placed graph. In repeatable.cc.
void MarkRepeatable(Graph& graph, const CompileOptions& options);

}  // namespace sluice

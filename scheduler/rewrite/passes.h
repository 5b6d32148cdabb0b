// Passes over the global graph that need no backward pass and no placement.
#pragma once

#include "core/backend/target.h"
#include "core/graph/graph.h"
#include "scheduler/options.h"

namespace sluice {

// Replaces each op that the Target has no kernel for, and that has a decomposition, with that. In
// decompose.cc.
void Decompose(Graph& graph, const Target& target);

// Removes plain copies, repeated computations and dead code.
void Simplify(Graph& graph);
void RemoveDeadCode(Graph& graph);

// Replaces what a model spells out with a form that is cheaper to run or to differentiate. In patterns.cc.
void RecognizePatterns(Graph& graph);

// As RecognizePatterns, for what Autodiff spells out. It removes dead code, so it must wait until the
// optimizer reads the gradients.
void RecognizeGradientPatterns(Graph& graph);

// Makes one kHead of a product with a weight and the cross-entropy that alone reads it. In heads.cc.
void RecognizeHeads(Graph& graph, Precision precision);

// A kHead's gradient makes the logits again, and so gives the sums too. That replaces the forward node,
// unless the sums' gradients depend on the sums, as they do where ranks share the classes.
void MergeHeadsWithGradients(Graph& graph);

// Moves nodes whose inputs no step changes to Rate::kOnce, unless that would store much more.
void Fold(Graph& graph);

// Multiplies the constant weights of a convolution or matrix product by the per-channel scale that follows
// it, as in batch norm's evaluation, and leaves only the shift. In fold_scales.cc.
void FoldScales(Graph& graph);

}  // namespace sluice

// The rewrites that must name their ops.
#pragma once

#include <span>

#include "core/op.h"
#include "core/target.h"
#include "scheduler/rewriter.h"

namespace sluice {

struct Pattern {
  const OpDef* op;
  // Merges neighbours into the node at `index`, if they match.
  void (*apply)(Rewriter& rewriter, int index);
};

// For a rank's graph with its layouts, in the order in which they are tried on a node.
std::span<const Pattern> FusionPatterns();

void ApplyPatterns(Rewriter& rewriter, std::span<const Pattern> patterns);

// As RecognizePatterns, for what Autodiff spells out. It removes dead code, so it must wait until the
// optimizer reads the gradients.
void RecognizeGradientPatterns(Graph& graph);

// With library epilogues, makes the product for a weight's gradient give that of the bias too. In
// bias_gradients.cc.
void AbsorbBiasGradients(Graph& graph, const Target& target);

// Pads the matrices of large products on tensor cores to the Target's row_alignment. In align_products.cc.
void AlignProducts(Graph& graph, const Target& target);

// Lets norms, attention and the class sums do the work of the nodes next to them, if the Target can. In
// neighbours.cc.
void AbsorbNeighbours(Graph& graph, const Target& target);

}  // namespace sluice

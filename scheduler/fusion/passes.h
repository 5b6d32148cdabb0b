// Passes that merge nodes of a rank's graph, which has its layouts. They run in this order.
#pragma once

#include "core/backend/target.h"
#include "core/graph/graph.h"

namespace sluice {

// Makes convolutions and matrix products add their bias and residual and apply their ReLU. In epilogues.cc.
void AbsorbEpilogues(Graph& graph, const Target& target);

// With library epilogues, makes the product for a weight's gradient give that of the bias too. In
// bias_gradients.cc.
void AbsorbBiasGradients(Graph& graph, const Target& target);

// Pads the matrices of large products on tensor cores to the Target's row_alignment. In align_products.cc.
void AlignProducts(Graph& graph, const Target& target);

// Lets norms, attention and the class sums do the work of the nodes next to them, if the Target can. In
// neighbours.cc.
void AbsorbNeighbours(Graph& graph, const Target& target);

// Merges batch norm with its neighbours, and elementwise nodes with each other.
void Fuse(Graph& graph);

}  // namespace sluice

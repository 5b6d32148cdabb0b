// The rewrites that must name their ops.
#pragma once

#include <span>

#include "core/graph/op.h"
#include "scheduler/rewrite/rewriter.h"

namespace sluice {

struct Pattern {
  const OpDef* op;
  // Merges neighbours into the node at `index`, if they match.
  void (*apply)(Rewriter& rewriter, int index);
};

// They are tried on each node in their order.
void ApplyPatterns(Rewriter& rewriter, std::span<const Pattern> patterns);
void ApplyPatterns(Graph& graph, std::span<const Pattern> patterns);

// Whether node `neighbour` applies just `op`, as often as node `index` runs.
bool Applies(const Rewriter& rewriter, int neighbour, ScalarOp op, int index);

// Erases node `neighbour`, and puts `merged` in the place of node `index`.
void Merge(Rewriter& rewriter, int neighbour, int index, Node merged);

}  // namespace sluice

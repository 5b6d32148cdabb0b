// The fusions that must name their ops.
#pragma once

#include <span>

#include "core/op.h"
#include "scheduler/rewriter.h"

namespace sluice {

struct Pattern {
  const OpDef* op;
  // Merges neighbours into the node at `index`, if they match.
  void (*apply)(Rewriter& rewriter, int index);
};

// In the order in which they are tried on a node.
std::span<const Pattern> FusionPatterns();

}  // namespace sluice

// What each value is computed from.
#pragma once

#include <vector>

#include "core/graph/graph.h"

namespace sluice {

struct Lineage {
  bool weights = false;  // The model's variables.
  bool samples = false;

  // An activation, or what follows from one.
  bool trunk() const { return weights && samples; }
  bool weights_alone() const { return weights && !samples; }
};

std::vector<Lineage> LineageOf(const Graph& graph);

}  // namespace sluice

// Names constants by how they are made, so that a job's plans can share them.
#pragma once

#include <cstdint>
#include <vector>

#include "core/graph/graph.h"

namespace sluice {

// For each value that is made once: a key that it has in common only with values of the same content, given
// the same variables. kUnsharedKey for the others.
std::vector<uint64_t> ConstantKeys(const Graph& graph);

}  // namespace sluice

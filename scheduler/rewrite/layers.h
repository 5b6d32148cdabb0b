// A model's layers, as its weights' scopes mark them: what stages and recomputation are cut between.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "core/graph/graph.h"

namespace sluice {

// The forward nodes that depend on both weights and samples. Positions count those alone.
struct Trunk {
  struct Layer {
    std::string name;  // "blocks.3", or "head"
    int begin = 0;     // The narrowest place between the weights of the one before and its own.
  };

  std::vector<int> nodes;
  std::vector<Layer> layers;
  // For each position, the bytes made before it and read from it on.
  std::vector<int64_t> crossing_bytes;
  // For each of the graph's variables, the position that first needs it, or -1.
  std::vector<int> first_use;
  // The blocks if they hold most of the weights, and otherwise all of the layers.
  int counted_layers = 0;
};

Trunk FindTrunk(const Graph& graph);

// The most pipeline stages that a forward graph allows: its counted layers, or those that it pins.
int CountLayers(const Graph& forward);

}  // namespace sluice

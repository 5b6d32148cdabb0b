// Which initialisers are the weights and biases of layers, for a file that does not say what trains.
#pragma once

#include <set>
#include <string>

#include "job/onnx/network.h"

namespace sluice::onnx {

// Those of convolutions, linear layers, embeddings and norms, also where these are spelled out. PyTorch's
// must be named as its layers name them, too: a fixed filter or a table of sines is used as a weight is.
std::set<std::string> FindLayerWeights(const Network& network);

}  // namespace sluice::onnx

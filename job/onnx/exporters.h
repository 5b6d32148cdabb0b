// What PyTorch's exporters do to a model's weights, unless they are told not to.
#pragma once

#include <functional>
#include <map>
#include <set>
#include <string>
#include <string_view>

#include "job/onnx/network.h"

namespace sluice::onnx {

// Such as "onnx::Conv_497", "val_12" and "815".
bool IsGenerated(std::string_view name);

// Gives the weights PyTorch's names and layouts again where the file shows how, and parts those that the
// older exporter stored once. Leaves the initialisers that are to be `kept`.
void RestoreWeights(Network& network, const std::function<bool(const std::string&)>& kept);

// For Network::depth_masks. PyTorch exports a layer in one mode, but such a file must serve as well as train.
std::map<std::string, std::string> FindDepthMasks(const Network& network);

// The parameters that a file with a record lacks, or has made stand for other tensors too.
std::set<std::string> FindLostParameters(const Network& network);

}  // namespace sluice::onnx

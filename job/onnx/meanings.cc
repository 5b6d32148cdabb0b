// What a model's outputs are, as far as its last operators show.
#include <algorithm>
#include <ranges>

#include "job/onnx/network.h"
#include "job/onnx/operators.h"

namespace sluice::onnx {
namespace {

using enum OnnxModel::Meaning;

// `operands` has the meanings of those inputs that depend on the model's.
OnnxModel::Meaning MeaningOf(const FileNode& node, const std::vector<OnnxModel::Meaning>& operands) {
  if (node.type == "Softmax") return kProbabilities;
  if (node.type == "Sigmoid") return kSigmoids;
  if (IsOneOf(node, {"Conv", "Gemm", "LogSoftmax", "MatMul"})) return kLogits;
  const OnnxModel::Meaning first = operands[0];
  if (Rearranges(node)) return first;
  if (std::ranges::count(operands, first) != std::ssize(operands)) return kUnknown;
  if (node.type == "Log") return first == kProbabilities ? kLogits : kUnknown;
  // An ensemble, or one model over several crops, averages its results.
  const bool averages =
      IsOneOf(node, {"AveragePool", "Dropout", "GlobalAveragePool", "Mean", "ReduceMean", "Sum"}) ||
      (IsOneOf(node, {"Div", "Mul"}) && operands.size() == 1);
  const bool keeps = IsOneOf(node, {"Add", "Gather", "Slice"}) ||
                     (first == kLogits ? IsOneOf(node, {"BatchNormalization", "Sub"}) : node.type == "Clip");
  return averages || keeps ? first : kUnknown;
}

}  // namespace

void FindMeanings(Network& network) {
  std::map<std::string, OnnxModel::Meaning> meanings;  // Of all that depends on the inputs' values.
  for (const OnnxModel::Port& input : network.inputs) meanings[input.name] = kUnknown;
  for (const FileNode& node : network.nodes) {
    std::vector<OnnxModel::Meaning> operands;
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      if (meanings.contains(node.inputs[i]) && node.op->UseOf(i) != Use::kTypeOnly)
        operands.push_back(meanings.at(node.inputs[i]));
    }
    if (!node.captured.empty()) operands.push_back(kUnknown);
    for (const std::string& name : node.outputs) {
      if (!operands.empty() && !name.empty()) meanings[name] = MeaningOf(node, operands);
    }
  }
  for (OnnxModel::Port& output : network.outputs) {
    const bool in_training = network.own && network.own->training_only.contains(output.name);
    output.meaning = meanings[in_training ? network.own->outputs.at(output.name) : output.name];
  }
}

std::vector<FileNode> SoftmaxBehind(const Network& network, const std::string& name) {
  std::vector<FileNode> chain;
  for (const FileNode& node : std::views::reverse(network.nodes)) {
    if (node.outputs[0] != (chain.empty() ? name : chain.back().inputs[0])) continue;
    chain.push_back(node);
    if (node.type == "Softmax") return {chain.rbegin(), chain.rend()};
    if (!Rearranges(node)) break;
  }
  return {};
}

}  // namespace sluice::onnx

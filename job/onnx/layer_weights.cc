#include "job/onnx/layer_weights.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <vector>

#include "core/base/names.h"
#include "job/onnx/operators.h"

namespace sluice::onnx {
namespace {

// How far a value is on the way through a layer.
enum class Stage : uint8_t {
  kNone,
  kLiteral,
  kMean,        // Or a function of one, such as a deviation.
  kNormalised,  // A norm's weight comes next.
  kWeighted,    // A bias comes next.
};

void ListNodes(const std::vector<FileNode>& nodes, std::vector<const FileNode*>& all) {
  for (const FileNode& node : nodes) {
    for (const auto& [name, attribute] : node.attributes) {
      if (const auto* subgraph = std::get_if<std::shared_ptr<const Subgraph>>(&attribute))
        ListNodes((*subgraph)->nodes, all);
    }
    all.push_back(&node);
  }
}

Stage StageAfter(const FileNode& node, const std::vector<Stage>& inputs) {
  using enum Stage;
  const auto has = [&](Stage stage) { return std::ranges::count(inputs, stage) > 0; };
  if (IsOneOf(node, {"Conv", "ConvTranspose", "Gemm", "MatMul"})) return kWeighted;
  if (node.type == "InstanceNormalization") return kNormalised;  // As group norm is exported.
  if (node.type == "ReduceMean") return kMean;
  if (node.type == "Constant") return kLiteral;
  if (Rearranges(node)) return inputs[0];
  if (has(kMean) && IsOneOf(node, {"Add", "Pow", "Reciprocal", "Sqrt"})) return kMean;
  if (has(kMean) && node.type == "Div") return inputs[0] == kLiteral ? kMean : kNormalised;
  if (has(kMean) && node.type == "Mul") return kNormalised;
  return has(kNormalised) && node.type == "Mul" ? kWeighted : kNone;
}

bool HasLayersName(std::string_view name) {
  constexpr std::string_view kNames[] = {"weight",        "bias",          "in_proj_weight", "in_proj_bias",
                                         "q_proj_weight", "k_proj_weight", "v_proj_weight"};
  return std::ranges::count(kNames, name.substr(name.rfind('.') + 1)) > 0;
}

// The exporter reorders their gates, so no node reads them as they are.
bool IsRecurrentWeight(const std::string& name) {
  return NameMatches("*weight_[ih]h_l[0-9]*", name) || NameMatches("*bias_[ih]h_l[0-9]*", name);
}

}  // namespace

std::set<std::string> FindLayerWeights(const Network& network) {
  std::vector<const FileNode*> nodes;
  ListNodes(network.nodes, nodes);
  std::map<std::string, Stage> stages;
  std::set<std::string> weights;
  std::set<std::string> vectors;  // Weights only if they are vectors.
  for (const FileNode* node : nodes) {
    std::vector<Stage> inputs;
    inputs.reserve(node->inputs.size());
    for (const std::string& name : node->inputs) inputs.push_back(stages[name]);
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (node->op->UseOf(i) == Use::kWeight) weights.insert(node->inputs[i]);
      if (IsOneOf(*node, {"Add", "Mul"}) &&
          inputs[1 - i] == (node->type == "Add" ? Stage::kWeighted : Stage::kNormalised)) {
        vectors.insert(node->inputs[i]);
      }
    }
    stages[node->outputs[0]] = StageAfter(*node, inputs);
  }
  for (const FileNode* node : std::views::reverse(nodes)) {
    if (!Rearranges(*node) && !IsOneOf(*node, {"Slice", "Split"})) continue;
    for (std::set<std::string>* names : {&weights, &vectors}) {
      if (names->contains(node->outputs[0])) names->insert(node->inputs[0]);
    }
  }
  std::set<std::string> found;
  for (const auto& [name, tensor] : network.initializers) {
    const bool is_vector = std::ranges::count(tensor.shape(), 1) + 1 >= std::ssize(tensor.shape());
    if ((weights.contains(name) || (vectors.contains(name) && is_vector)) &&
        (!network.from_pytorch || HasLayersName(name))) {
      found.insert(name);
    }
    if (network.from_pytorch && IsRecurrentWeight(name)) found.insert(name);
  }
  return found;
}

}  // namespace sluice::onnx

// Which initialisers are weights. A file does not say: exporters store constants beside the parameters.
#include <fnmatch.h>

#include <algorithm>
#include <cmath>
#include <ranges>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "core/status.h"
#include "job/onnx/network.h"
#include "job/onnx/operators.h"

namespace sluice::onnx {
namespace {

using Names = std::set<std::string>;

// Such as "onnx::Conv_497", "val_12" and "815".
bool IsGenerated(std::string_view name) {
  return name.starts_with("onnx::") || name.starts_with("val_") || name.starts_with("_v_") ||
         std::ranges::all_of(name, absl::ascii_isdigit);
}

template <typename Predicate>
bool All(const Tensor& tensor, Predicate predicate) {
  const Tensor floats = tensor.Cast(DType::kF32);
  return std::ranges::all_of(floats.values<float>(), predicate);
}

bool IsUniform(const Tensor& tensor) {
  return tensor.size() > 0 && All(tensor, [first = tensor.At(0)](float value) { return value == first; });
}

// One that is added to scores, or, unless it is a layer's weight, one that they are multiplied by.
bool IsMask(const Tensor& tensor, bool layer_weight) {
  if (!All(tensor, [](float value) { return !std::isinf(value); })) return true;
  if (layer_weight) return false;
  constexpr float kLarge = 100;  // What Swin Transformer subtracts.
  if (All(tensor, [](float value) { return value == 0; })) return false;
  if (All(tensor, [](float value) { return value == 0 || value <= -kLarge; })) return true;
  return tensor.shape().size() >= 2 && !IsUniform(tensor) &&
         All(tensor, [](float value) { return value == 0 || value == 1; });
}

// PyTorch's older exporter keeps one of several parameters that happen to be equal, as fresh ones are, and
// makes the others with Identity nodes. They must train apart.
void SeparateEqualWeights(Network& network) {
  std::erase_if(network.nodes, [&](const FileNode& node) {
    if (node.type != "Identity" || !node.name.starts_with("Identity_") || node.outputs[0].empty())
      return false;
    const auto source = network.initializers.find(node.inputs[0]);
    if (source == network.initializers.end() ||
        std::ranges::count(network.outputs, node.outputs[0], &OnnxModel::Port::name) > 0) {
      return false;
    }
    network.initializers[node.outputs[0]] = source->second;
    return true;
  });
}

// A layer's weight may reach it through these.
constexpr std::string_view kRearranging[] = {"Cast", "Expand",    "Identity", "Reshape",
                                             "Tile", "Transpose", "Unsqueeze"};

// What the model does with each name, directly or through other nodes.
struct Uses {
  Names evaluated;
  Names differentiated;
  Names layer_weights;
  Names statistics;
  Names instance_norm;
};

void FindUses(const Network& network, const std::vector<FileNode>& nodes, Uses& uses) {
  for (const FileNode& node : std::views::reverse(nodes)) {
    const auto gives = [&](const Names& names) {
      return std::ranges::any_of(node.outputs,
                                 [&](const auto& name) { return !name.empty() && names.contains(name); });
    };
    const bool evaluated = gives(uses.evaluated);
    const bool differentiated = gives(uses.differentiated);
    const bool passes_weight = gives(uses.layer_weights) && std::ranges::count(kRearranging, node.type) > 0;
    for (const auto& [name, attribute] : node.attributes) {
      const auto* subgraph = std::get_if<std::shared_ptr<const Subgraph>>(&attribute);
      if (subgraph == nullptr) continue;
      const std::vector<std::string>& results = (*subgraph)->outputs;
      if (evaluated) uses.evaluated.insert(results.begin(), results.end());
      if (differentiated) uses.differentiated.insert(results.begin(), results.end());
      FindUses(network, (*subgraph)->nodes, uses);
    }
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      const std::string& name = node.inputs[i];
      const Use use = node.op->UseOf(i);
      if (use == Use::kTypeOnly) continue;
      if (evaluated || use == Use::kEvaluated) uses.evaluated.insert(name);
      if (use == Use::kStatistic) uses.statistics.insert(name);
      if (use == Use::kWeight || passes_weight) uses.layer_weights.insert(name);
      if (node.type == "InstanceNormalization") uses.instance_norm.insert(name);
      const bool computed_bound = use == Use::kBound && !network.initializers.contains(name);
      if (differentiated &&
          (use == Use::kData || use == Use::kWeight || use == Use::kSequence || computed_bound))
        uses.differentiated.insert(name);
    }
  }
}

bool IsParameter(const std::string& name, const Tensor& tensor, const Uses& uses) {
  if (!uses.differentiated.contains(name) || tensor.shape().empty() || tensor.size() == 0) return false;
  const bool layer_weight = uses.layer_weights.contains(name);
  if (IsGenerated(name)) {
    if (tensor.size() == 1 && !layer_weight) return false;
    // Group norm is exported as an instance norm with ones and zeros, followed by its real weights.
    if (uses.instance_norm.contains(name) && IsUniform(tensor)) return false;
  }
  return !IsMask(tensor, layer_weight);
}

std::string SomeOf(const std::vector<std::string>& names) {
  return absl::StrCat("\"", names[0], "\"",
                      names.size() > 1 ? absl::StrCat(" and ", names.size() - 1, " more") : "");
}

}  // namespace

absl::Status ChooseWeights(Network& network, const std::vector<std::string>& also_trained) {
  if (network.from_pytorch) SeparateEqualWeights(network);
  Uses uses;
  for (const OnnxModel::Port& output : network.outputs) uses.differentiated.insert(output.name);
  FindUses(network, network.nodes, uses);
  Names unmatched(also_trained.begin(), also_trained.end());
  const auto is_named = [&](const std::string& name) {
    const auto matches = [&](const std::string& pattern) {
      return fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
    };
    std::erase_if(unmatched, matches);
    return std::ranges::any_of(also_trained, matches);
  };
  for (const auto& [name, tensor] : network.initializers) {
    const bool may_change = IsFloat(tensor.dtype()) && !uses.evaluated.contains(name);
    if (may_change && uses.statistics.contains(name)) {
      network.statistics.insert(name);
    } else if (may_change && (is_named(name) || IsParameter(name, tensor, uses))) {
      network.parameters.insert(name);
    } else if (!IsGenerated(name)) {
      network.buffers[name] = tensor;
    }
  }
  if (unmatched.empty()) return absl::OkStatus();
  return Invalid("the pattern \"", *unmatched.begin(),
                 "\" matches no initialiser that could be trained: one of "
                 "floats, which is no running statistic and decides no shape");
}

bool UsesBatchStatistics(const FileNode& node, int64_t opset) {
  if (opset < 14) return node.outputs.size() > 1;
  const auto mode = node.attributes.find("training_mode");
  return mode != node.attributes.end() && std::get<int64_t>(mode->second) != 0;
}

std::vector<std::string> TrainingWarnings(const Network& network) {
  std::vector<std::string> frozen_norms;
  std::vector<std::string> idle_dropouts;
  std::map<std::string, int> readers;
  bool shows_training = false;
  bool newer_exporter = false;
  for (const FileNode& node : network.nodes) {
    for (const std::string& name : node.inputs) ++readers[name];
    newer_exporter |= node.name.starts_with("node_");
    const bool third_input = node.inputs.size() > 2 && !node.inputs[2].empty();
    if (node.type == "BatchNormalization") {
      shows_training |= UsesBatchStatistics(node, network.opset);
      if (!UsesBatchStatistics(node, network.opset)) frozen_norms.push_back(node.name);
    } else if (node.type == "Dropout") {
      const auto mode = third_input ? network.initializers.find(node.inputs[2]) : network.initializers.end();
      const bool idle = !third_input || (mode != network.initializers.end() &&
                                         All(mode->second, [](float value) { return value == 0; }));
      shows_training |= !idle;
      if (idle) idle_dropouts.push_back(node.name);
    }
  }
  std::vector<std::string> renamed;
  std::vector<std::string> merged;
  std::vector<std::string> scalars;
  for (const auto& [name, tensor] : network.initializers) {
    const bool trained = network.parameters.contains(name);
    if (trained && IsGenerated(name)) renamed.push_back(name);
    if (trained && network.from_pytorch && newer_exporter && readers[name] > 1 && IsUniform(tensor))
      merged.push_back(name);
    if (!trained && network.from_pytorch && IsFloat(tensor.dtype()) && tensor.shape().empty() &&
        !IsGenerated(name))
      scalars.push_back(name);
  }

  constexpr std::string_view kRecipe =
      "; export with dynamo=False, do_constant_folding=False, training=torch.onnx.TrainingMode.TRAINING";
  std::vector<std::string> warnings;
  const auto warn = [&](const std::vector<std::string>& names, std::string_view before,
                        std::string_view after, std::string_view advice) {
    if (!names.empty()) warnings.push_back(absl::StrCat(before, SomeOf(names), after, advice));
  };
  warn(frozen_norms, "the batch norm ", " will keep the stored running statistics", kRecipe);
  warn(idle_dropouts, "the dropout ", " will drop nothing", kRecipe);
  warn(renamed, "the parameter ", " lost PyTorch's name, so results will not load back", kRecipe);
  warn(merged, "the parameter ", " may stand for several equal ones, which will train as one", kRecipe);
  // Nothing marks the place of a dropout or a batch norm that is gone, so this goes by the export's other
  // signs.
  if (network.from_pytorch && !shows_training && (!warnings.empty() || newer_exporter)) {
    warnings.push_back(
        absl::StrCat("the model was exported for inference, so any batch norm or dropout that it "
                     "had is frozen or folded away",
                     kRecipe));
  }
  warn(scalars, "the scalar ", " will not be trained", "; if it is a parameter, name it in model.onnx.train");
  return warnings;
}

}  // namespace sluice::onnx

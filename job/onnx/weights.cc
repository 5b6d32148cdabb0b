// Which initialisers are weights. Exporters store constants beside the parameters, and few say which is
// which.
#include <algorithm>
#include <cmath>
#include <iterator>
#include <ranges>

#include "core/base/names.h"
#include "core/base/status.h"
#include "job/onnx/exporters.h"
#include "job/onnx/layer_weights.h"
#include "job/onnx/network.h"
#include "job/onnx/operators.h"

namespace sluice::onnx {
namespace {

using Names = std::set<std::string>;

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
  if (tensor.data() == nullptr) return false;  // A layer's weight that was left unread.
  if (!All(tensor, [](float value) { return !std::isinf(value); })) return true;
  if (layer_weight) return false;
  constexpr float kLarge = 100;  // What Swin Transformer subtracts.
  if (All(tensor, [](float value) { return value == 0; })) return false;
  if (All(tensor, [](float value) { return value == 0 || value <= -kLarge; })) return true;
  return tensor.shape().size() >= 2 && !IsUniform(tensor) &&
         All(tensor, [](float value) { return value == 0 || value == 1; });
}

// No parameter starts with an infinity, or with only zeros and such numbers.
bool HidesScores(const Tensor& tensor) {
  if (tensor.data() == nullptr) return false;
  return !All(tensor, [](float value) { return !std::isinf(value); }) ||
         (IsMask(tensor, /*layer_weight=*/false) && !IsUniform(tensor) &&
          All(tensor, [](float value) { return value <= 0; }));
}

// What the model does with each name, directly or through other nodes.
struct Uses {
  Names evaluated;
  Names differentiated;
  Names bounds;  // Initialisers such as an exponent, which a gradient reaches if they are trained.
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
    const bool passes_weight = gives(uses.layer_weights) && Rearranges(node);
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
      if (differentiated && use == Use::kBound) uses.bounds.insert(name);
    }
  }
}

// Whether it is kept as a variable, even if frozen. Checkpoints hold the variables, so this must not change.
bool LooksLikeParameter(const std::string& name, const Tensor& tensor, const Uses& uses) {
  if (!uses.differentiated.contains(name) || tensor.shape().empty()) return false;
  const bool layer_weight = uses.layer_weights.contains(name);
  if (IsGenerated(name)) {
    if (tensor.size() == 1 && !layer_weight) return false;
    // Group norm is exported as an instance norm with ones and zeros, followed by its real weights.
    if (uses.instance_norm.contains(name) && IsUniform(tensor)) return false;
  }
  return !IsMask(tensor, layer_weight);
}

// Judges the float initialisers that a gradient can reach, and that the user has not declared.
class Judge {
 public:
  Judge(Network& network, const Uses& uses) : network_(network), uses_(uses) {
    for (const FileNode& node : network.nodes) {
      newer_exporter_ |= network.from_pytorch && node.name.starts_with("node_");
      for (const std::string& name : node.inputs) ++readers_[name];
    }
  }

  // Notes any doubt in the network.
  bool IsParameter(const std::string& name, const Tensor& tensor) {
    return network_.record.empty() ? ByUse(name, tensor) : ByRecord(name);
  }

 private:
  bool ByRecord(const std::string& name) {
    const ExportRecord& record = network_.record;
    if (record.is_parameter.contains(name)) return record.is_parameter.at(name);
    const auto sources = record.folded_from.find(name);
    if (sources != record.folded_from.end() && std::ranges::any_of(sources->second, [&](const auto& source) {
          return record.arguments.contains(source);
        })) {
      network_.folded.insert(name);
    }
    // Only the list of parameters shows that what has no kind is not made from one.
    if (record.arguments.empty() && network_.initializers.at(name).size() > 1)
      network_.undeclared.insert(name);
    return false;
  }

  bool ByUse(const std::string& name, const Tensor& tensor) {
    const bool looks = LooksLikeParameter(name, tensor, uses_);
    if (!looks && HidesScores(tensor)) return false;
    if (network_.from_pytorch && IsGenerated(name)) {
      // The older exporter makes an initialiser only from the model's tensors, and the newer from literals
      // too.
      if (looks || !newer_exporter_) network_.folded.insert(name);
    } else if (looks ? !layer_weights_.contains(name) : !IsGenerated(name)) {
      network_.undeclared.insert(name);
    } else if (looks && newer_exporter_ && readers_[name] > 1) {
      network_.lost.insert(name);
    }
    return looks;
  }

  Network& network_;
  const Uses& uses_;
  Names layer_weights_ = FindLayerWeights(network_);
  std::map<std::string, int> readers_;
  bool newer_exporter_ = false;
};

absl::Status MatchesNoWeight(const std::string& pattern) {
  return Invalid("the pattern \"", pattern,
                 "\" matches no initialiser that could be trained: one of floats, which is no running "
                 "statistic and decides no shape");
}

// Frozen parameters are statistics that nothing updates, so that other weights can replace them.
absl::Status ChooseRecordedWeights(Network& network, const std::vector<std::string>& also_trained) {
  const OwnRecord& record = *network.own;
  Uses uses;
  FindUses(network, network.nodes, uses);
  Names unmatched(also_trained.begin(), also_trained.end());
  for (const auto& [name, tensor] : network.initializers) {
    const bool updated = record.updates.contains(name) || uses.statistics.contains(name);
    const bool may_train = IsFloat(tensor.dtype()) && !updated && !uses.evaluated.contains(name);
    if (may_train)
      std::erase_if(unmatched, [&](const std::string& pattern) { return NameMatches(pattern, name); });
    if (may_train && (record.trained.contains(name) || AnyMatches(also_trained, name))) {
      network.parameters.insert(name);
    } else if (updated || (may_train && record.frozen.contains(name))) {
      network.statistics.insert(name);
    } else {
      network.buffers[name] = tensor;
    }
  }
  RETURN_IF_ERROR(ReadValues(network, network.parameters));
  for (auto& [name, buffer] : network.buffers) buffer = network.initializers.at(name);
  return unmatched.empty() ? absl::OkStatus() : MatchesNoWeight(*unmatched.begin());
}

}  // namespace

absl::Status ChooseWeights(Network& network, const std::vector<std::string>& also_trained,
                           const Names& saved) {
  if (network.own) return ChooseRecordedWeights(network, also_trained);
  // Whoever writes "*" has not seen what an exporter made, and does not vouch for that.
  const auto vouched_for = [&](const std::string& name) {
    return std::ranges::any_of(also_trained, [&](const std::string& pattern) {
      return !pattern.starts_with('*') && NameMatches(pattern, name);
    });
  };
  const auto kept = [&](const std::string& name) { return saved.contains(name) || vouched_for(name); };
  if (network.from_pytorch) RestoreWeights(network, kept);
  Uses uses;
  for (const OnnxModel::Port& output : network.outputs) uses.differentiated.insert(output.name);
  FindUses(network, network.nodes, uses);
  Names needs_no_values;
  std::ranges::set_difference(uses.layer_weights, uses.instance_norm,
                              std::inserter(needs_no_values, needs_no_values.end()));
  RETURN_IF_ERROR(ReadValues(network, needs_no_values));
  network.lost = FindLostParameters(network);
  Judge judge(network, uses);
  Names unmatched(also_trained.begin(), also_trained.end());
  for (const auto& [name, tensor] : network.initializers) {
    const bool may_change = IsFloat(tensor.dtype()) && !uses.evaluated.contains(name);
    if (may_change && uses.statistics.contains(name)) {
      network.statistics.insert(name);
      continue;
    }
    const bool reached = uses.differentiated.contains(name) || uses.bounds.contains(name);
    bool trained = may_change && reached && tensor.size() > 0 && judge.IsParameter(name, tensor);
    trained |= may_change && saved.contains(name) && LooksLikeParameter(name, tensor, uses);
    const auto matches = [&](const std::string& pattern) { return NameMatches(pattern, name); };
    if (may_change && std::ranges::any_of(also_trained, matches)) {
      trained = true;
      std::erase_if(unmatched, matches);
      network.undeclared.erase(name);
      if (vouched_for(name)) network.folded.erase(name);
    }
    if (trained) {
      network.parameters.insert(name);
    } else if (!IsGenerated(name)) {
      network.buffers[name] = tensor;
    }
  }
  RETURN_IF_ERROR(ReadValues(network, network.parameters));
  for (auto& [name, buffer] : network.buffers) buffer = network.initializers.at(name);
  if (!saved.empty()) {
    // A run goes on as the model that it began as.
    network.lost.clear();
    network.folded.clear();
  }
  return unmatched.empty() ? absl::OkStatus() : MatchesNoWeight(*unmatched.begin());
}

bool UsesBatchStatistics(const FileNode& node, int64_t opset) {
  if (opset < 14) return node.outputs.size() > 1;
  const auto mode = node.attributes.find("training_mode");
  return mode != node.attributes.end() && std::get<int64_t>(mode->second) != 0;
}

}  // namespace sluice::onnx

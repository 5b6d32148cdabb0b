#include "job/onnx/exporters.h"

#include <algorithm>
#include <map>
#include <vector>

#include "absl/strings/ascii.h"
#include "core/backend/host_tensor.h"
#include "core/backend/tensor_type.h"
#include "job/onnx/operators.h"

namespace sluice::onnx {
namespace {

using NodeList = std::vector<const FileNode*>;
using NodesByName = std::map<std::string, NodeList>;

// Once for each operand.
NodesByName FindReaders(const Network& network) {
  NodesByName readers;
  for (const FileNode& node : network.nodes) {
    for (const std::string& name : node.reads()) readers[name].push_back(&node);
  }
  return readers;
}

// Whether the call that a node comes from was given that parameter.
bool WasGiven(const ExportRecord& record, const FileNode& node, const std::string& parameter) {
  const auto argument = record.arguments.find(parameter);
  return argument != record.arguments.end() && node.source.arguments.contains(argument->second);
}

// The older exporter keeps one of several parameters that happen to be equal, as fresh ones are, and makes
// the others with Identity nodes. They must train apart.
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
    if (network.unread.contains(source->first))
      network.unread[node.outputs[0]] = network.unread[source->first];
    if (network.doubles.contains(source->first)) network.doubles.insert(node.outputs[0]);
    return true;
  });
}

Tensor Transposed(const Tensor& matrix) {
  const Shape shape{matrix.shape()[1], matrix.shape()[0]};
  if (matrix.data() == nullptr) return {matrix.dtype(), shape, nullptr};
  Tensor transposed(matrix.dtype(), shape);
  Relayout({matrix.dtype(), shape, Layout({1, 0})}, matrix.data(), Layout(), transposed.data());
  return transposed;
}

// Both exporters store the weight of a linear layer transposed, under a new name, if its input is no matrix.
// Only the newer one records what it did: a call that was given the weight itself, and multiplies by
// something made from it alone, is a linear one. Returns PyTorch's name for that weight, or "".
std::string WeightTransposedTo(const std::string& name, const NodeList& readers, const ExportRecord& record) {
  const auto sources = record.folded_from.find(name);
  if (readers.empty() || sources == record.folded_from.end() || sources->second.size() != 1) return "";
  const std::string& weight = sources->second[0];
  const auto is_linear = [&](const FileNode* node) {
    return node->type == "MatMul" && node->inputs[1] == name && WasGiven(record, *node, weight);
  };
  return std::ranges::all_of(readers, is_linear) ? weight : "";
}

// Unread, they are taken to be what the exporter's record says.
bool AreEqual(const Tensor& a, const Tensor& b) {
  return a.dtype() == b.dtype() && a.shape() == b.shape() &&
         (a.data() == nullptr || b.data() == nullptr || SameValues(a, b));
}

struct Original {
  std::string name;
  Tensor values;
};

void RestoreLinearWeights(Network& network, const std::function<bool(const std::string&)>& kept) {
  NodesByName readers = FindReaders(network);
  std::map<std::string, Original> originals;
  for (const auto& [name, tensor] : network.initializers) {
    if (tensor.shape().size() != 2 || tensor.size() == 0 || kept(name)) continue;
    if (std::string own = WeightTransposedTo(name, readers[name], network.record); !own.empty())
      originals[name] = {own, Transposed(tensor)};
  }

  std::map<std::string, FileNode> transposes;
  for (const auto& [name, original] : originals) {
    // A tied weight is there already.
    const auto [stored, is_new] = network.initializers.emplace(original.name, original.values);
    if (!is_new && !AreEqual(stored->second, original.values)) continue;
    network.initializers.erase(name);
    if (const auto unread = network.unread.extract(name); unread && is_new) {
      network.unread[original.name] = [read = unread.mapped()]() -> absl::StatusOr<Tensor> {
        ASSIGN_OR_RETURN(const Tensor values, read());
        return Transposed(values);
      };
    }
    FileNode& node = transposes[name] = {name, "Transpose", FindOperator("Transpose")};
    node.inputs = {original.name};
    node.outputs = {name};
    network.record.is_parameter[original.name] = true;
    node.source.arguments = {network.record.arguments.at(original.name)};
  }
  // Each goes just before its first reader, where its weight is first needed.
  for (FileNode& node : std::exchange(network.nodes, {})) {
    if (node.type == "MatMul") {
      if (const auto first = transposes.extract(node.inputs[1])) network.nodes.push_back(first.mapped());
    }
    network.nodes.push_back(std::move(node));
  }
}

bool ShowsTraining(const Network& network) {
  return std::ranges::any_of(network.nodes, [&](const FileNode& node) {
    return node.type == "Dropout" ||
           (node.type == "BatchNormalization" && UsesBatchStatistics(node, network.opset));
  });
}

// The optimiser leaves no Constant node, and stores what it computes as initialisers that have no kind.
bool IsUnoptimised(const Network& network) {
  return std::ranges::count(network.nodes, "Constant", &FileNode::type) > 0 &&
         std::ranges::all_of(network.initializers, [&](const auto& entry) {
           return network.record.is_parameter.contains(entry.first);
         });
}

}  // namespace

bool IsGenerated(std::string_view name) {
  return name.starts_with("onnx::") || name.starts_with("val_") || name.starts_with("_v_") ||
         std::ranges::all_of(name, absl::ascii_isdigit);
}

void RestoreWeights(Network& network, const std::function<bool(const std::string&)>& kept) {
  SeparateEqualWeights(network);
  RestoreLinearWeights(network, kept);
  const auto is_folded = [](const auto& entry) { return entry.first.starts_with("onnx::"); };
  if (std::ranges::any_of(network.initializers, is_folded) && !ShowsTraining(network)) {
    network.warnings.emplace_back(
        "the model seems to be exported with the defaults, which leave no trace of any dropout that it had");
  }
}

// x * bernoulli(p) / p in any order, where the mask may be spelled as uniform < p, or as floor(uniform + p).
std::map<std::string, std::string> FindDepthMasks(const Network& network) {
  std::map<std::string, const FileNode*> makers;
  for (const FileNode& node : network.nodes) makers[node.outputs[0]] = &node;
  const auto made_by = [&](const std::string& name, std::initializer_list<std::string_view> types) {
    return makers.contains(name) && IsOneOf(*makers[name], types) ? makers[name] : nullptr;
  };
  const auto mean_of = [&](const FileNode& mask) -> std::string {
    if (mask.type == "Bernoulli") return mask.inputs[0];
    if (!IsOneOf(mask, {"Cast", "CastLike", "Floor"})) return "";
    const FileNode* draw = made_by(mask.inputs[0], {mask.type == "Floor" ? "Add" : "Less"});
    for (size_t i = 0; draw != nullptr && i < (draw->type == "Add" ? 2U : 1U); ++i) {
      if (made_by(draw->inputs[i], {"RandomUniform", "RandomUniformLike"}) != nullptr)
        return draw->inputs[1 - i];
    }
    return "";
  };
  const auto rescales = [&](const FileNode* reader) {
    return reader->type == "Div" || (reader->type == "Mul" && made_by(reader->inputs[0], {"Div"}) != nullptr);
  };
  NodesByName readers = FindReaders(network);
  std::map<std::string, std::string> masks;
  for (const FileNode& node : network.nodes) {
    const NodeList& own = readers[node.outputs[0]];
    if (const std::string mean = mean_of(node); !mean.empty() && own.size() == 1 && rescales(own[0]))
      masks[node.outputs[0]] = mean;
  }
  return masks;
}

std::set<std::string> FindLostParameters(const Network& network) {
  const ExportRecord& record = network.record;
  if (IsUnoptimised(network)) return {};  // Then it lacks only what the model does not use.
  // The names under which modules were given parameters. A tied weight is given under more than one.
  std::set<std::string> arguments;
  std::set<std::string> second_names;
  for (const FileNode& node : network.nodes) {
    arguments.insert(node.source.arguments.begin(), node.source.arguments.end());
    for (const std::string& name : node.inputs) {
      if (WasGiven(record, node, name))
        second_names.insert(node.source.module + "." + name.substr(name.rfind('.') + 1));
    }
  }
  std::set<std::string> lost;
  NodesByName readers = FindReaders(network);
  for (const auto& [name, argument] : record.arguments) {
    if (!record.is_parameter.contains(name) || !network.initializers.contains(name)) {
      if (arguments.contains(argument) || !second_names.contains(name)) lost.insert(name);
      continue;
    }
    // The optimiser keeps one of several equal tensors, constants among them, up to this size.
    constexpr int64_t kMaxMerged = 1024;
    const auto given = [&](const FileNode* node) { return WasGiven(record, *node, name); };
    if (network.initializers.at(name).size() <= kMaxMerged && readers[name].size() > 1 &&
        !std::ranges::all_of(readers[name], given)) {
      lost.insert(name);
    }
  }
  return lost;
}

}  // namespace sluice::onnx

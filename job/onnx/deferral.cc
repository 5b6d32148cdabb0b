// A plan has fixed sizes. So a predictor compiles a model only up to its first selections, such as a
// detector's NonMaxSuppression, and defers what follows from them.
#include <algorithm>

#include "job/onnx/network.h"
#include "job/onnx/operators.h"

namespace sluice::onnx {
namespace {

bool Selects(const FileNode& node) {
  const auto has_selection = [](const auto& attribute) {
    const auto* subgraph = std::get_if<std::shared_ptr<const Subgraph>>(&attribute.second);
    return subgraph != nullptr && std::ranges::any_of((*subgraph)->nodes, Selects);
  };
  return node.op->inputs.find(static_cast<char>(Use::kSelecting)) != std::string_view::npos ||
         std::ranges::any_of(node.attributes, has_selection);
}

}  // namespace

void DeferSelections(Network& network) {
  // The names whose values differ from call to call, and those that the deferred nodes have by themselves.
  std::set<std::string> varying = network.parameters;
  varying.insert(network.statistics.begin(), network.statistics.end());
  for (const OnnxModel::Port& input : network.inputs) varying.insert(input.name);
  std::set<std::string> deferred;
  std::set<std::string> constants{""};
  for (const auto& [name, tensor] : network.initializers) {
    if (!varying.contains(name)) constants.insert(name);
  }
  std::set<std::string> needed;
  for (FileNode& node : network.nodes) {
    if (node.for_training) continue;
    const std::vector<std::string> reads = node.reads();
    bool varies = IsRandom(node);
    for (size_t i = 0; i < reads.size(); ++i) {
      varies |=
          varying.contains(reads[i]) && (i >= node.inputs.size() || node.op->UseOf(i) != Use::kTypeOnly);
      node.deferred |= deferred.contains(reads[i]);
    }
    node.deferred |= varies && Selects(node);
    if (node.deferred) needed.insert(reads.begin(), reads.end());
    for (const std::string& name : node.outputs) {
      if (name.empty()) continue;
      if (varies) varying.insert(name);
      if (node.deferred) deferred.insert(name);
      if (node.type == "Constant") constants.insert(name);
    }
  }
  if (deferred.empty()) return;
  for (const OnnxModel::Port& output : network.outputs) {
    if (!network.own || !network.own->training_only.contains(output.name)) needed.insert(output.name);
  }
  std::erase_if(needed,
                [&](const std::string& name) { return deferred.contains(name) || constants.contains(name); });
  network.handed_over = std::move(needed);
}

}  // namespace sluice::onnx

// Sorts a Network's nodes, which a file may hold in any order.
#include <algorithm>
#include <map>

#include "absl/strings/str_join.h"
#include "core/base/status.h"
#include "job/onnx/network.h"

namespace sluice::onnx {
namespace {

constexpr int kSource = -1;

// For each name, the index of the node that makes it.
absl::StatusOr<std::map<std::string, int>> FindProducers(const Network& network) {
  std::map<std::string, int> producers{{"", kSource}};
  for (const auto& [name, tensor] : network.initializers) producers[name] = kSource;
  for (const OnnxModel::Port& input : network.inputs) {
    if (!producers.emplace(input.name, kSource).second)
      return Invalid("the input \"", input.name, "\" is defined twice");
  }
  for (int index = 0; index < std::ssize(network.nodes); ++index) {
    const FileNode& node = network.nodes[index];
    for (const std::string& name : node.outputs) {
      if (!name.empty() && !producers.emplace(name, index).second)
        return Invalid(node.type, " node \"", node.name, "\" defines \"", name, "\" a second time");
    }
  }
  const OwnRecord record = network.own.value_or(OwnRecord());
  std::vector<std::string> results;
  for (const OnnxModel::Port& output : network.outputs) {
    if (!record.training_only.contains(output.name)) results.push_back(output.name);
  }
  for (const auto* values : {&record.outputs, &record.updates}) {
    for (const auto& [name, value] : *values) results.push_back(value);
  }
  for (const std::string& name : results) {
    if (name.empty() || !producers.contains(name))
      return Invalid("nothing defines the output \"", name, "\"");
  }
  return producers;
}

}  // namespace

absl::Status SortNodes(Network& network) {
  ASSIGN_OR_RETURN(const auto producers, FindProducers(network));
  std::vector<FileNode>& nodes = network.nodes;
  std::vector<std::vector<std::string>> reads;
  reads.reserve(nodes.size());
  for (const FileNode& node : nodes) reads.push_back(node.reads());
  std::vector<FileNode> sorted;
  // Depth first, on a stack of our own, since a chain may be longer than the thread's stack allows.
  enum class State : uint8_t { kNew, kOnPath, kDone };
  std::vector<State> states(nodes.size(), State::kNew);
  std::vector<size_t> next_input(nodes.size());
  std::vector<int> path;
  const auto visit = [&](int index) {
    if (index == kSource || states[index] != State::kNew) return;
    states[index] = State::kOnPath;
    path.push_back(index);
  };
  for (int root = 0; root < std::ssize(nodes); ++root) {
    for (visit(root); !path.empty();) {
      const int index = path.back();
      FileNode& node = nodes[index];
      if (next_input[index] == reads[index].size()) {
        states[index] = State::kDone;
        sorted.push_back(std::move(node));
        path.pop_back();
        continue;
      }
      const std::string& name = reads[index][next_input[index]++];
      const auto found = producers.find(name);
      if (found == producers.end())
        return Invalid(node.type, " node \"", node.name, "\" reads \"", name, "\", which nothing defines");
      if (found->second != kSource && nodes[found->second].for_training != node.for_training)
        return Invalid(node.type, " node \"", node.name, "\" reads \"", name,
                       "\", which is of the other mode's graph");
      if (found->second != kSource && states[found->second] == State::kOnPath) {
        const auto print = [&](std::string* out, int i) { absl::StrAppend(out, "\"", nodes[i].name, "\""); };
        return Invalid("its graph has a cycle, through the nodes ",
                       absl::StrJoin(std::ranges::find(path, found->second), path.end(), ", ", print));
      }
      visit(found->second);
    }
  }
  nodes = std::move(sorted);
  return absl::OkStatus();
}

}  // namespace sluice::onnx

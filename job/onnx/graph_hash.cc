#include "job/onnx/graph_hash.h"

#include <bit>
#include <map>
#include <string_view>
#include <vector>

#include "absl/strings/str_join.h"
#include "core/base/hash.h"
#include "core/base/status.h"
#include "job/onnx/network.h"

namespace sluice {
namespace {

// For each name, the hash of all that its value is computed from.
using Hashes = std::map<std::string, uint64_t>;

template <typename... Parts>
uint64_t Mix(uint64_t hash, const Parts&... parts) {
  return StableHash(absl::StrCat(hash, ";", parts...));
}

uint64_t HashOf(const Tensor& tensor) {
  const std::string_view bytes(static_cast<const char*>(tensor.data()), tensor.bytes());
  return Mix(StableHash(bytes), absl::StrJoin(tensor.shape(), ","));
}

uint64_t HashOf(const std::vector<std::string>& names, const Hashes& hashes) {
  uint64_t hash = 0;
  for (const std::string& name : names) hash = Mix(hash, hashes.contains(name) ? hashes.at(name) : 0);
  return hash;
}

void AddNodes(const std::vector<onnx::FileNode>& nodes, int depth, Hashes& hashes);

uint64_t HashOf(const onnx::Attribute& attribute, int depth, const Hashes& outer) {
  if (const auto* number = std::get_if<int64_t>(&attribute)) return Mix(0, *number);
  if (const auto* number = std::get_if<double>(&attribute)) return std::bit_cast<uint64_t>(*number);
  if (const auto* text = std::get_if<std::string>(&attribute)) return StableHash(*text);
  if (const auto* list = std::get_if<Shape>(&attribute)) return Mix(0, absl::StrJoin(*list, ","));
  if (const auto* tensor = std::get_if<Tensor>(&attribute)) return HashOf(*tensor);
  const auto* body = std::get_if<std::shared_ptr<const onnx::Subgraph>>(&attribute);
  if (body == nullptr) return 0;
  Hashes hashes = outer;
  for (size_t i = 0; i < (*body)->inputs.size(); ++i) hashes[(*body)->inputs[i]] = Mix(i, "input ", depth);
  AddNodes((*body)->nodes, depth + 1, hashes);
  return HashOf((*body)->outputs, hashes);
}

void AddNodes(const std::vector<onnx::FileNode>& nodes, int depth, Hashes& hashes) {
  for (const onnx::FileNode& node : nodes) {
    uint64_t hash = Mix(HashOf(node.inputs, hashes), node.type);
    for (const auto& [name, attribute] : node.attributes)
      hash = Mix(hash, name, "=", HashOf(attribute, depth, hashes));
    for (size_t i = 0; i < node.outputs.size(); ++i) {
      if (!node.outputs[i].empty()) hashes[node.outputs[i]] = Mix(hash, i);
    }
  }
}

}  // namespace

absl::StatusOr<uint64_t> HashOfGraph(const std::string& path, const OnnxModel& model) {
  ASSIGN_OR_RETURN(onnx::Network network, onnx::ReadNetwork(path));
  RETURN_IF_ERROR(onnx::ReadValues(network, {model.parameters().begin(), model.parameters().end()}));
  Hashes hashes;
  for (size_t i = 0; i < network.inputs.size(); ++i) hashes[network.inputs[i].name] = Mix(i, "input");
  for (const std::string& name : model.parameters()) hashes[name] = StableHash(name);
  for (const std::string& name : model.statistics()) hashes[name] = StableHash(name);
  for (const auto& [name, constant] : network.initializers) {
    if (!hashes.contains(name)) hashes[name] = HashOf(constant);
  }
  AddNodes(network.nodes, 0, hashes);
  uint64_t hash = Mix(0, network.opset);
  for (const OnnxModel::Port& output : network.outputs) hash = Mix(hash, hashes[output.name]);
  if (!network.own) return hash;
  for (const auto* values : {&network.own->outputs, &network.own->updates}) {
    for (const auto& [name, value] : *values) hash = Mix(hash, name, hashes[value]);
  }
  return hash;
}

}  // namespace sluice

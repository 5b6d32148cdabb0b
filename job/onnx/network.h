// An ONNX model in memory, checked and without Protobuf.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"
#include "core/tensor.h"
#include "job/onnx/model.h"

namespace sluice::onnx {

struct Operator;
struct Subgraph;

// Empty for the kinds that no operator here takes, such as sparse tensors. A list of floats becomes a Tensor.
using Attribute = std::variant<std::monostate, int64_t, double, std::string, Shape, Tensor,
                               std::shared_ptr<const Subgraph>>;

struct FileNode {
  std::string name;
  std::string type;  // With its domain in front, unless that is the standard one.
  const Operator* op = nullptr;
  // An empty name stands for one that is left out.
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
  std::map<std::string, Attribute, std::less<>> attributes;
  std::set<std::string> captured;  // What its subgraphs read from outside.
};

// The body of a Loop, or a branch of an If.
struct Subgraph {
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
  std::vector<FileNode> nodes;
};

struct Network {
  std::string file_name;
  int64_t opset = 0;
  bool from_pytorch = false;
  std::vector<OnnxModel::Port> inputs;
  std::vector<OnnxModel::Port> outputs;
  std::map<std::string, Tensor> initializers;
  std::vector<FileNode> nodes;  // Each after those that make its inputs.

  // The initialisers that are variables. The rest are constants.
  std::set<std::string> parameters;
  std::set<std::string> statistics;
  Tensors buffers;  // The constants whose names no exporter made up.
};

// All but what ChooseWeights decides.
absl::StatusOr<Network> ReadNetwork(const std::string& path);

// For a number of the format's DataType. f64 stays f64.
absl::StatusOr<DType> StoredType(int64_t code);
inline DType ComputedType(DType stored) { return stored == DType::kF64 ? DType::kF32 : stored; }

// Checks that each name is defined once, and puts the nodes in order.
absl::Status SortNodes(Network& network);

// Decides which initialisers are parameters, statistics and buffers.
absl::Status ChooseWeights(Network& network, const std::vector<std::string>& also_trained);
// Whether a BatchNormalization node is in training mode.
bool UsesBatchStatistics(const FileNode& node, int64_t opset);
std::vector<std::string> TrainingWarnings(const Network& network);

Outputs Import(const Network& network, const Scope& scope, const std::map<std::string, Value>& inputs);

}  // namespace sluice::onnx

// An ONNX model in memory, checked and without Protobuf.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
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

// The call in PyTorch that a node comes from, as the newer exporter records it.
struct NodeSource {
  std::string module;
  std::set<std::string> arguments;
};

// What that exporter records of the model's tensors.
struct ExportRecord {
  std::map<std::string, bool> is_parameter;  // For the initialisers that are such a tensor as it stands.
  std::map<std::string, std::vector<std::string>> folded_from;  // For those that its optimiser computed.
  std::map<std::string, std::string> arguments;  // Every parameter, with its name in a NodeSource.

  bool empty() const { return is_parameter.empty() && arguments.empty(); }
};

// What sluice.export records. Such a file has a graph for each of the model's modes.
struct OwnRecord {
  std::set<std::string> trained;
  std::set<std::string> frozen;                // Parameters too.
  std::map<std::string, std::string> ties;     // From a tensor's further names to its initialiser's.
  std::set<std::string> detached;              // The results of Identity nodes.
  std::map<std::string, std::string> outputs;  // In training: the value of each.
  std::map<std::string, std::string> updates;  // Likewise, of the buffers that a step changes.
  std::set<std::string> training_only;         // Among the outputs.
};

struct FileNode {
  std::string name;
  std::string type;  // With its domain in front, unless that is the standard one.
  const Operator* op = nullptr;
  // An empty name stands for one that is left out.
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
  std::map<std::string, Attribute, std::less<>> attributes;
  std::set<std::string> captured;  // What its subgraphs read from outside.
  NodeSource source;
  bool for_training = false;  // It is of an OwnRecord's second graph.
  bool deferred = false;      // It depends on a selection that is made for each prediction.

  std::vector<std::string> reads() const {
    std::vector<std::string> names = inputs;
    names.insert(names.end(), captured.begin(), captured.end());
    return names;
  }
};

// The body of a Loop, or a branch of an If.
struct Subgraph {
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
  std::vector<FileNode> nodes;
};

using ValueReader = std::function<absl::StatusOr<Tensor>()>;

struct Network {
  std::string file_name;
  int64_t opset = 0;
  bool from_pytorch = false;
  std::vector<OnnxModel::Port> inputs;
  std::vector<OnnxModel::Port> outputs;
  std::map<std::string, Tensor> initializers;
  std::map<std::string, ValueReader> unread;  // The large ones among them that have no data yet.
  std::vector<FileNode> nodes;                // Each after those that make its inputs.
  ExportRecord record;
  std::optional<OwnRecord> own;
  std::string encoded;            // The file's model for inference, without its initialisers' values.
  std::set<std::string> doubles;  // The inputs, stored tensors and casts that are f64 there, and f32 here.

  // The initialisers that are variables. The rest are constants.
  std::set<std::string> parameters;
  std::set<std::string> statistics;
  Tensors buffers;  // The constants whose names no exporter made up.
  // In a bare export: the masks of stochastic depth, with the means that stand for them in evaluation.
  std::map<std::string, std::string> depth_masks;
  std::set<std::string> handed_over;  // What the deferred nodes and the outputs need of the other nodes.

  // What stands in the way of training, unless it is frozen.
  std::set<std::string> undeclared;  // Initialisers that could be parameters or buffers.
  std::set<std::string> folded;      // Initialisers that the exporter computed from what may be parameters.
  std::set<std::string> lost;        // PyTorch's parameters that the exporter merged or removed.

  std::vector<std::string> warnings;  // For someone who trains it.
};

// The file as it stands, with its nodes sorted. It leaves the large initialisers unread.
absl::StatusOr<Network> ReadNetwork(const std::string& path);
// Reads those, but for the ones that are named.
absl::Status ReadValues(Network& network, const std::set<std::string>& except = {});

// For a number of the format's DataType. f64 stays f64.
absl::StatusOr<DType> StoredType(int64_t code);
inline DType ComputedType(DType stored) { return stored == DType::kF64 ? DType::kF32 : stored; }

// Checks that each name is defined once, and puts the nodes in order.
absl::Status SortNodes(Network& network);

// Decides which initialisers are parameters, statistics and buffers. Only layers' parameters stay unread.
absl::Status ChooseWeights(Network& network, const std::vector<std::string>& also_trained,
                           const std::set<std::string>& saved);
// Refuses to train what may not be the model that was exported. `frozen` has names of initialisers.
absl::Status CheckTrainable(const Network& network, const std::set<std::string>& frozen);
// Whether a BatchNormalization node is in training mode.
bool UsesBatchStatistics(const FileNode& node, int64_t opset);

// Marks the deferred nodes, and fills `handed_over` if there are any.
void DeferSelections(Network& network);

// Gives each output its meaning.
void FindMeanings(Network& network);
// The Softmax that makes `name`, and the nodes that rearrange its result on the way. Empty if none does.
std::vector<FileNode> SoftmaxBehind(const Network& network, const std::string& name);

struct ImportOptions {
  std::set<std::string> logits;  // Outputs that give their logarithms, if they are probabilities.
  bool check_training = true;
  bool defers = false;  // A predictor's outputs are those that are handed over, if there are any.
};
Outputs Import(const Network& network, const Scope& scope, const std::map<std::string, Value>& inputs,
               const ImportOptions& options);
// The model's outputs, from those. Each node runs by itself on the CPU, once its sizes are known.
absl::StatusOr<Tensors> RunDeferred(const Network& network, const Tensors& handed_over, int threads);

absl::Status WriteNetwork(const Network& network, const Tensors& weights, const std::string& path);

}  // namespace sluice::onnx

// Writes a model for inference, with other weights.
#include <algorithm>
#include <filesystem>
#include <limits>

#include "core/backend/host_tensor.h"
#include "core/base/status.h"
#include "google/protobuf/io/coded_stream.h"
#include "google/protobuf/io/zero_copy_stream_impl_lite.h"
#include "job/io/file_system.h"
#include "job/io/mapped_pages.h"
#include "job/onnx/stored.h"

namespace sluice::onnx {
namespace {

// The node, and those of its subgraphs.
void VisitWithin(file::Node& node, const std::function<void(file::Node&)>& visit) {
  visit(node);
  for (file::Attribute& attribute : *node.mutable_attribute()) {
    if (!attribute.has_g()) continue;
    for (file::Node& inner : *attribute.mutable_g()->mutable_node()) VisitWithin(inner, visit);
  }
}

void ForEachNode(file::Graph& graph, const std::function<void(file::Node&)>& visit) {
  for (file::Node& node : *graph.mutable_node()) VisitWithin(node, visit);
}

std::string_view RawDataOf(const Tensor& tensor) {
  return {static_cast<const char*>(tensor.data()), static_cast<size_t>(tensor.bytes())};
}

file::Tensor Described(const std::string& name, int32_t type, const Shape& shape) {
  file::Tensor described;
  described.set_name(name);
  described.set_data_type(type);
  described.mutable_dims()->Assign(shape.begin(), shape.end());
  return described;
}

// What begins a field that has so many bytes.
std::string FieldStart(int number, int64_t bytes) {
  constexpr int kDelimitedType = 2;
  std::string start;
  google::protobuf::io::StringOutputStream stream(&start);
  google::protobuf::io::CodedOutputStream output(&stream);
  output.WriteTag(number << 3 | kDelimitedType);
  output.WriteVarint64(bytes);
  output.Trim();
  return start;
}

// As the importer runs it in evaluation.
void Evaluating(const Network& network, file::Node& node) {
  const auto keep = [](auto& names, int count) {
    names.erase(names.begin() + std::min(count, names.size()), names.end());
  };
  if (node.op_type() == "Dropout" && network.from_pytorch && !network.own) keep(*node.mutable_input(), 1);
  if (node.op_type() == "BatchNormalization" && network.statistics.contains(node.input(3)) &&
      network.statistics.contains(node.input(4))) {
    keep(*node.mutable_output(), 1);
    for (file::Attribute& attribute : *node.mutable_attribute()) {
      if (attribute.name() == "training_mode" || attribute.name() == "is_test")
        attribute.set_i(attribute.name() == "is_test" ? 1 : 0);
    }
  }
  if (const auto mask = network.depth_masks.find(node.output(0)); mask != network.depth_masks.end()) {
    node.set_input(0, mask->second);
    if (node.op_type().starts_with("Cast")) return;
    node.set_op_type("Identity");
    node.clear_attribute();
  }
}

// Returns the names that the other nodes and the outputs read.
std::set<std::string> RemoveUnread(file::Graph& graph) {
  std::set<std::string> read;
  std::vector<std::string> open;
  const auto add_outputs = [&](const file::Graph& of) {
    for (const file::Port& port : of.output()) open.push_back(port.name());
  };
  add_outputs(graph);
  std::map<std::string, file::Node*> makers;
  for (file::Node& node : *graph.mutable_node()) {
    for (const std::string& name : node.output()) makers[name] = &node;
  }
  while (!open.empty()) {
    const std::string name = std::move(open.back());
    open.pop_back();
    if (name.empty() || !read.insert(name).second || !makers.contains(name)) continue;
    VisitWithin(*makers[name], [&](file::Node& node) {
      open.insert(open.end(), node.input().begin(), node.input().end());
      for (const file::Attribute& attribute : node.attribute()) add_outputs(attribute.g());
    });
  }
  const auto is_unread = [&](const file::Node& node) {
    return std::ranges::none_of(node.output(), [&](const std::string& name) { return read.contains(name); });
  };
  graph.mutable_node()->erase(std::ranges::remove_if(*graph.mutable_node(), is_unread).begin(),
                              graph.node().end());
  return read;
}

// Follows RestoreWeights, and returns the initialisers that the graph then reads.
std::vector<file::Tensor> TakeInitializers(const Network& network, file::Graph& graph) {
  std::map<std::string, int32_t> types;
  for (const file::Tensor& tensor : graph.initializer()) types[tensor.name()] = tensor.data_type();
  graph.clear_initializer();
  google::protobuf::RepeatedPtrField<file::Node> nodes;
  for (const FileNode& added : network.nodes) {
    if (!types.contains(added.outputs[0])) continue;
    file::Node& transpose = *nodes.Add();
    transpose.set_op_type(added.type);
    transpose.add_input(added.inputs[0]);
    transpose.add_output(added.outputs[0]);
    types[added.inputs[0]] = types[added.outputs[0]];
  }
  for (file::Node& node : *graph.mutable_node()) {
    if (network.initializers.contains(node.output(0))) {
      types[node.output(0)] = types[node.input(0)];
    } else {
      nodes.Add(std::move(node));
    }
  }
  graph.mutable_node()->Swap(&nodes);

  std::set<std::string> read = RemoveUnread(graph);
  std::erase_if(read, [&](const std::string& name) { return !network.initializers.contains(name); });
  const auto is_gone = [&](const file::Port& port) {
    return types.contains(port.name()) && !read.contains(port.name());
  };
  graph.mutable_input()->erase(
      std::remove_if(graph.mutable_input()->begin(), graph.mutable_input()->end(), is_gone),
      graph.input().end());
  std::vector<file::Tensor> initializers;
  initializers.reserve(read.size());
  for (const std::string& name : read)
    initializers.push_back(Described(name, types.at(name), network.initializers.at(name).shape()));
  return initializers;
}

// Protobuf would copy every weight, so their bytes go between the pieces that it encodes.
class ModelWriter {
 public:
  ModelWriter(const Network& network, const Tensors& weights) : network_(network), weights_(weights) {}

  absl::Status Write(const std::string& path) {
    if (!model_.ParseFromString(network_.encoded)) return Failed("cannot parse the model again");
    ForEachNode(*model_.mutable_graph(), [&](file::Node& node) { Evaluating(network_, node); });
    initializers_ = TakeInitializers(network_, *model_.mutable_graph());
    for (const file::Tensor& tensor : initializers_) RETURN_IF_ERROR(CheckGiven(tensor.name()));
    if (static_cast<int64_t>(model_.ByteSizeLong()) + InitializerBytes() > kMostModelBytes)
      RETURN_IF_ERROR(MoveOut(path + ".data"));

    const std::string graph = model_.graph().SerializeAsString();
    model_.clear_graph();
    ASSIGN_OR_RETURN(const std::unique_ptr<Replacement> file, Replacement::Begin(path));
    RETURN_IF_ERROR(
        file->Append(model_.SerializeAsString() +
                     FieldStart(file::Model::kGraphFieldNumber, std::ssize(graph) + InitializerBytes())));
    RETURN_IF_ERROR(file->Append(graph));
    for (const file::Tensor& tensor : initializers_) {
      RETURN_IF_ERROR(file->Append(StartOf(tensor)));
      if (IsInside(tensor)) RETURN_IF_ERROR(AppendValues(tensor, *file));
    }
    return file->Commit();
  }

 private:
  static constexpr int64_t kMostModelBytes = std::numeric_limits<int32_t>::max() - 16;

  static bool IsInside(const file::Tensor& tensor) { return tensor.external_data().empty(); }
  static int64_t ValueBytes(const file::Tensor& tensor) {
    return ElementCount({tensor.dims().begin(), tensor.dims().end()}) *
           SizeOf(*StoredType(tensor.data_type()));
  }

  // All of an initialiser but its values.
  static std::string StartOf(const file::Tensor& tensor) {
    const int64_t bytes = IsInside(tensor) ? ValueBytes(tensor) : 0;
    const std::string start = tensor.SerializeAsString() +
                              (IsInside(tensor) ? FieldStart(file::Tensor::kRawDataFieldNumber, bytes) : "");
    return FieldStart(file::Graph::kInitializerFieldNumber, std::ssize(start) + bytes) + start;
  }

  int64_t InitializerBytes() const {
    int64_t bytes = 0;
    for (const file::Tensor& tensor : initializers_)
      bytes += std::ssize(StartOf(tensor)) + (IsInside(tensor) ? ValueBytes(tensor) : 0);
    return bytes;
  }

  bool IsWeight(const std::string& name) const {
    return network_.parameters.contains(name) || network_.statistics.contains(name);
  }

  absl::Status CheckGiven(const std::string& name) const {
    if (!IsWeight(name)) return absl::OkStatus();
    const Shape& shape = network_.initializers.at(name).shape();
    if (weights_.contains(name) && weights_.at(name).shape() == shape)
      return CheckOnHost(name, weights_.at(name));
    return Invalid("the weights must have ", name, ", of the shape ", ToString(shape));
  }

  absl::Status AppendValues(const file::Tensor& tensor, Replacement& file) const {
    absl::Status status;
    VisitInPieces((IsWeight(tensor.name()) ? weights_ : network_.initializers).at(tensor.name()),
                  [&](int64_t /*first*/, const Tensor& rows) {
                    status.Update(file.Append(RawDataOf(rows.Cast(*StoredType(tensor.data_type())))));
                  });
    return status;
  }

  absl::Status MoveOut(const std::filesystem::path& path) {
    ASSIGN_OR_RETURN(const std::unique_ptr<Replacement> file, Replacement::Begin(path));
    int64_t offset = 0;
    for (file::Tensor& tensor : initializers_) {
      if (ValueBytes(tensor) < kLargeTensorBytes) continue;
      RETURN_IF_ERROR(AppendValues(tensor, *file));
      tensor.set_data_location(1);
      const std::pair<const char*, std::string> place[] = {{"location", path.filename()},
                                                           {"offset", absl::StrCat(offset)},
                                                           {"length", absl::StrCat(ValueBytes(tensor))}};
      for (const auto& [key, value] : place) {
        file::Entry& entry = *tensor.add_external_data();
        entry.set_key(key);
        entry.set_value(value);
      }
      offset += ValueBytes(tensor);
    }
    return file->Commit();
  }

  const Network& network_;
  const Tensors& weights_;
  file::Model model_;
  std::vector<file::Tensor> initializers_;
};

}  // namespace

absl::StatusOr<std::string> EncodeForWriting(file::Model model, TensorReader& tensors) {
  model.clear_training_info();
  model.clear_functions();
  auto& metadata = *model.mutable_metadata_props();
  metadata.erase(std::ranges::remove(metadata, kOwnRecordKey, &file::Entry::key).begin(), metadata.end());
  for (file::Tensor& tensor : *model.mutable_graph()->mutable_initializer())
    tensor = Described(tensor.name(), tensor.data_type(), {});
  // The new file lies elsewhere.
  absl::Status status;
  const auto embed = [&](file::Tensor& tensor) {
    if (tensor.data_location() != 1) return;
    const absl::StatusOr<Tensor> values = tensors.Read(tensor);
    if (status.Update(values.status()); !status.ok()) return;
    tensor = Described(tensor.name(), tensor.data_type(), values->shape());
    tensor.set_raw_data(RawDataOf(values->Cast(*StoredType(tensor.data_type()))));
  };
  ForEachNode(*model.mutable_graph(), [&](file::Node& node) {
    for (file::Attribute& attribute : *node.mutable_attribute()) {
      if (attribute.has_t()) embed(*attribute.mutable_t());
      if (attribute.has_g()) std::ranges::for_each(*attribute.mutable_g()->mutable_initializer(), embed);
    }
  });
  RETURN_IF_ERROR(status);
  return model.SerializeAsString();
}

absl::Status WriteNetwork(const Network& network, const Tensors& weights, const std::string& path) {
  return ModelWriter(network, weights).Write(path);
}

}  // namespace sluice::onnx

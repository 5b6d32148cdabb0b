// From an .onnx file to a Network.
#include <utf8_validity.h>

#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "core/base/status.h"
#include "job/io/stored_shape.h"
#include "job/onnx/network.h"
#include "job/onnx/operators.h"
#include "job/onnx/stored.h"

namespace sluice::onnx {
namespace {

constexpr int64_t kFirstOpset = 6;
constexpr int64_t kLastOpset = 25;

bool IsDouble(int64_t code) { return StoredType(code).value_or(DType::kF32) == DType::kF64; }

bool IsStandard(const std::string& domain) { return domain.empty() || domain == "ai.onnx"; }

absl::StatusOr<int64_t> ReadOpset(const file::Model& model) {
  for (const file::Opset& opset : model.opset_import()) {
    if (!IsStandard(opset.domain())) continue;
    if (opset.version() >= kFirstOpset && opset.version() <= kLastOpset) return opset.version();
    return Invalid("its opset is ", opset.version(), ", but must be from ", kFirstOpset, " to ", kLastOpset,
                   "; export it again with such an opset_version");
  }
  if (model.opset_import().empty()) return Invalid("it names no opset; the file may be truncated");
  return kLastOpset;  // It has no standard operators, and the others will be listed.
}

absl::StatusOr<Attribute> ReadAttribute(const file::Attribute& stored, TensorReader& tensors) {
  switch (stored.type() + int64_t{1}) {
    case file::Attribute::kFFieldNumber:
      return Attribute(double{stored.f()});
    case file::Attribute::kIFieldNumber:
      return Attribute(stored.i());
    case file::Attribute::kSFieldNumber:
      return Attribute(stored.s());
    case file::Attribute::kStringsFieldNumber:
      return Attribute(absl::StrJoin(stored.strings(), " "));
    case file::Attribute::kTFieldNumber:
      return tensors.Read(stored.t());
    case file::Attribute::kFloatsFieldNumber:
      return Tensor::Of<float>({stored.floats_size()}, {stored.floats().begin(), stored.floats().end()});
    case file::Attribute::kIntsFieldNumber:
      return Shape(stored.ints().begin(), stored.ints().end());
    default:
      return Attribute();
  }
}

bool IsQuantised(const std::string& type) {
  constexpr std::string_view kSigns[] = {"uantize", "QLinear",     "Integer", "NBits",
                                         "Bnb4",    ".QAttention", ".QGemm"};
  return std::ranges::any_of(kSigns, [&](std::string_view sign) { return absl::StrContains(type, sign); });
}

// Goes on after a fault, so that one message names all that stands in the way.
class NodeReader {
 public:
  NodeReader(TensorReader& tensors, Network& network)
      : tensors_(tensors), doubles_(network.doubles), opset_(network.opset) {}

  void Read(const file::Graph& graph, std::vector<FileNode>& nodes) {
    for (const file::Node& stored : graph.node()) {
      FileNode node;
      node.name = stored.name().empty() && stored.output_size() > 0 ? stored.output(0) : stored.name();
      node.type = absl::StrCat(IsStandard(stored.domain()) ? "" : stored.domain() + ".", stored.op_type());
      absl::Status status = ReadNode(stored, node);
      for (FileNode& added : Upgrade(node, opset_))
        status.Update(CheckNode(nodes.emplace_back(std::move(added))));
      node.op = FindOperator(node.type);
      if (node.op == nullptr) {
        unsupported_[node.type].push_back(absl::StrCat("\"", node.name, "\""));
      } else if (status.Update(CheckNode(node)); !status.ok()) {
        faults_.push_back(absl::StrCat(node.type, " node \"", node.name, "\": ", status.message()));
      }
      nodes.push_back(std::move(node));
    }
  }

  absl::Status status() const {
    for (const auto& [type, names] : unsupported_) {
      if (!IsQuantised(type)) continue;
      return Invalid("the model is quantised, as its ", type, " node ", names[0],
                     " shows, which is not supported; use the file from before quantisation");
    }
    std::vector<std::string> faults = faults_;
    if (!unsupported_.empty()) {
      const auto print = [](std::string* out, const auto& entry) {
        absl::StrAppend(out, entry.first, entry.second.size() == 1 ? " (node " : " (nodes ",
                        absl::StrJoin(entry.second, ", "), ")");
      };
      faults.insert(faults.begin(), "unsupported operators: " + absl::StrJoin(unsupported_, ", ", print));
    }
    return faults.empty() ? absl::OkStatus() : Invalid(absl::StrJoin(faults, ". "));
  }

 private:
  absl::Status ReadNode(const file::Node& stored, FileNode& node) {
    node.inputs.assign(stored.input().begin(), stored.input().end());
    node.outputs.assign(stored.output().begin(), stored.output().end());
    node.source = ReadNodeSource(stored);
    for (const file::Attribute& attribute : stored.attribute()) {
      if (IsDouble(attribute.t().data_type()) ||
          ((attribute.name() == "to" || attribute.name() == "dtype") && IsDouble(attribute.i())))
        doubles_.insert(node.outputs.begin(), node.outputs.end());
      ASSIGN_OR_RETURN(node.attributes[attribute.name()], attribute.has_g()
                                                              ? ReadSubgraph(attribute.g(), node.captured)
                                                              : ReadAttribute(attribute, tensors_));
    }
    return absl::OkStatus();
  }

  absl::StatusOr<Attribute> ReadSubgraph(const file::Graph& stored, std::set<std::string>& captured) {
    auto subgraph = std::make_shared<Subgraph>();
    for (const file::Port& port : stored.input()) subgraph->inputs.push_back(port.name());
    for (const file::Port& port : stored.output()) {
      if (port.name().empty()) return Invalid("an output of its subgraph has no name");
      subgraph->outputs.push_back(port.name());
    }
    for (const file::Tensor& tensor : stored.initializer()) {
      FileNode& node = subgraph->nodes.emplace_back(tensor.name(), "Constant", FindOperator("Constant"));
      node.outputs = {tensor.name()};
      if (IsDouble(tensor.data_type())) doubles_.insert(tensor.name());
      ASSIGN_OR_RETURN(node.attributes["value"], tensors_.Read(tensor));
    }
    Read(stored, subgraph->nodes);

    std::set<std::string> defined(subgraph->inputs.begin(), subgraph->inputs.end());
    const auto capture = [&](const auto& names) {
      for (const std::string& name : names) {
        if (!defined.contains(name)) captured.insert(name);
      }
    };
    for (const FileNode& node : subgraph->nodes) {
      capture(node.inputs);
      capture(node.captured);
      defined.insert(node.outputs.begin(), node.outputs.end());
    }
    capture(subgraph->outputs);
    return Attribute(std::move(subgraph));
  }

  TensorReader& tensors_;
  std::set<std::string>& doubles_;
  int64_t opset_;
  std::map<std::string, std::vector<std::string>> unsupported_;
  std::vector<std::string> faults_;
};

// These names go into JSON.
absl::Status CheckName(const std::string& name) {
  if (!name.empty() && utf8_range::IsStructurallyValid(name)) return absl::OkStatus();
  return Invalid("its name must be UTF-8 text, and not empty");
}

absl::Status ReadInitializer(const file::Tensor& stored, std::optional<Extent> raw, TensorReader& tensors,
                             Network& network) {
  RETURN_IF_ERROR(CheckName(stored.name()));
  if (network.initializers.contains(stored.name())) return Invalid("it is defined twice");
  ASSIGN_OR_RETURN(const auto found, tensors.Find(stored, raw));
  network.initializers[stored.name()] = found.first;
  if (found.second) network.unread[stored.name()] = found.second;
  if (IsDouble(stored.data_type())) network.doubles.insert(stored.name());
  return absl::OkStatus();
}

absl::Status ReadModel(file::Model& model, const std::map<int, Extent>& left_out, const std::string& path,
                       Network& network) {
  if (!model.has_graph()) return Invalid("it holds no graph, so it is truncated or no ONNX model");
  ASSIGN_OR_RETURN(network.opset, ReadOpset(model));
  network.from_pytorch = model.producer_name() == "pytorch";
  RETURN_IF_ERROR(InlineFunctions(model));
  const file::Graph& graph = model.graph();
  TensorReader tensors(path);
  network.record = ReadExportRecord(graph);
  ASSIGN_OR_RETURN(network.own, ReadOwnRecord(model));
  if (!network.own) model.clear_training_info();
  NodeReader reader(tensors, network);
  reader.Read(graph, network.nodes);
  const size_t for_evaluation = network.nodes.size();
  for (const file::Training& training : model.training_info())
    reader.Read(training.algorithm(), network.nodes);
  for (size_t i = for_evaluation; i < network.nodes.size(); ++i) network.nodes[i].for_training = true;
  RETURN_IF_ERROR(reader.status());
  if (graph.sparse_initializer_size() > 0) return Invalid("sparse initialisers are not supported");
  const auto about = [](std::string_view kind, const std::string& name, const absl::Status& status) {
    return Annotate(absl::StrCat(kind, " \"", name, "\""), status);
  };
  for (int i = 0; i < graph.initializer_size(); ++i) {
    const file::Tensor& stored = graph.initializer(i);
    const auto raw = left_out.contains(i) ? std::optional(left_out.at(i)) : std::nullopt;
    RETURN_IF_ERROR(about("initialiser", stored.name(), ReadInitializer(stored, raw, tensors, network)));
  }
  for (const file::Port& port : graph.input()) {
    if (!network.initializers.contains(port.name()))
      RETURN_IF_ERROR(about("input", port.name(), ReadPort(port, network.inputs)));
    if (IsDouble(port.type().tensor_type().elem_type())) network.doubles.insert(port.name());
  }
  for (const file::Port& port : graph.output())
    RETURN_IF_ERROR(about("output", port.name(), ReadPort(port, network.outputs)));
  if (network.outputs.empty()) return Invalid("its graph has no outputs");
  if (network.own) RETURN_IF_ERROR(ApplyOwnRecord(model, network));
  RETURN_IF_ERROR(SortNodes(network));
  ASSIGN_OR_RETURN(network.encoded, EncodeForWriting(std::move(model), tensors));
  return absl::OkStatus();
}

}  // namespace

absl::Status ReadPort(const file::Port& stored, std::vector<OnnxModel::Port>& ports) {
  RETURN_IF_ERROR(CheckName(stored.name()));
  if (!stored.type().has_tensor_type()) return Invalid("it must be declared as a tensor");
  const file::Port::TensorType& type = stored.type().tensor_type();
  ASSIGN_OR_RETURN(const DType dtype, StoredType(type.elem_type()));
  OnnxModel::Port& port = ports.emplace_back(stored.name(), ComputedType(dtype));
  if (!type.has_shape()) return absl::OkStatus();
  port.shape.emplace();
  for (const file::Port::Dimension& dim : type.shape().dim())
    port.shape->push_back(dim.has_dim_value() && dim.dim_value() >= 0 ? dim.dim_value() : -1);
  return CheckStoredShape(*port.shape);
}

absl::StatusOr<Network> ReadNetwork(const std::string& path) {
  ASSIGN_OR_RETURN(Outline outline, Outline::Read(path));
  file::Model model;
  if (!model.ParseFromString(std::exchange(outline.encoded, {})))
    return Annotate(path, CannotParse(outline.file_bytes));
  Network network{.file_name = path.substr(path.rfind('/') + 1)};
  RETURN_IF_ERROR(Annotate(path, ReadModel(model, outline.left_out, path, network)));
  return network;
}

absl::Status ReadValues(Network& network, const std::set<std::string>& except) {
  for (auto& [name, read] : std::exchange(network.unread, {})) {
    if (except.contains(name)) {
      network.unread[name] = std::move(read);
    } else {
      ASSIGN_OR_RETURN(network.initializers[name], read());
    }
  }
  return absl::OkStatus();
}

}  // namespace sluice::onnx

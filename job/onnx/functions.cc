// Inlines the functions that a model defines for itself.
#include <map>
#include <tuple>

#include "core/backend/tensor_type.h"
#include "core/base/status.h"
#include "google/protobuf/io/zero_copy_stream_impl_lite.h"
#include "job/onnx/stored.h"

namespace sluice::onnx {
namespace {

using Nodes = google::protobuf::RepeatedPtrField<file::Node>;

// A few functions that each call the next twice would otherwise fill the memory.
constexpr int kMaxDepth = 64;
constexpr int64_t kMaxInlinedNodes = 1 << 18;
constexpr int64_t kMaxInlinedBytes = 1 << 28;

// Nodes can hold tensors, subgraphs and names of any size, so their number alone bounds nothing.
class Budget {
 public:
  absl::Status Spend(int64_t bytes) {
    spent_ += bytes;
    if (spent_ <= kMaxInlinedBytes) return absl::OkStatus();
    return Invalid("its functions expand to more than ", FormatBytes(kMaxInlinedBytes));
  }

  absl::Status SpendOnCopy(const google::protobuf::MessageLite& original, Message message) {
    constexpr int64_t kBytesPerPart = 128;
    RETURN_IF_ERROR(Spend(static_cast<int64_t>(original.ByteSizeLong())));
    const std::string encoded = original.SerializeAsString();
    const int bytes = static_cast<int>(encoded.size());
    google::protobuf::io::ArrayInputStream stream(encoded.data(), bytes);
    ASSIGN_OR_RETURN(const int64_t parts, CountParts(stream, bytes, message));
    return Spend(parts * kBytesPerPart);
  }

 private:
  int64_t spent_ = 0;
};

// One use of a function.
struct Expansion {
  Budget& budget;
  std::string prefix;
  std::map<std::string, std::string> names{{"", ""}};
  std::map<std::string, const file::Attribute*> arguments;

  absl::Status Rename(std::string& name) {
    const auto found = names.find(name);
    name = found == names.end() ? prefix + name : found->second;
    return budget.Spend(std::ssize(name));
  }

  // Turns a copy of one of the function's nodes into a node of the caller's graph.
  absl::Status Adopt(file::Node& node) {
    for (std::string& name : *node.mutable_input()) RETURN_IF_ERROR(Rename(name));
    for (std::string& name : *node.mutable_output()) RETURN_IF_ERROR(Rename(name));
    if (!node.name().empty()) node.set_name(prefix + node.name());
    RETURN_IF_ERROR(budget.Spend(std::ssize(node.name())));
    for (file::Attribute& attribute : *node.mutable_attribute()) {
      if (attribute.has_g()) RETURN_IF_ERROR(Adopt(*attribute.mutable_g()));
    }
    return BindAttributes(node);
  }

  absl::Status Adopt(file::Graph& graph) {
    for (file::Port& port : *graph.mutable_input()) RETURN_IF_ERROR(Rename(*port.mutable_name()));
    for (file::Port& port : *graph.mutable_output()) RETURN_IF_ERROR(Rename(*port.mutable_name()));
    for (file::Tensor& tensor : *graph.mutable_initializer()) RETURN_IF_ERROR(Rename(*tensor.mutable_name()));
    for (file::Node& inner : *graph.mutable_node()) RETURN_IF_ERROR(Adopt(inner));
    return absl::OkStatus();
  }

  // Gives `node` the caller's attributes in place of its references to them.
  absl::Status BindAttributes(file::Node& node) {
    google::protobuf::RepeatedPtrField<file::Attribute> bound;
    for (file::Attribute& attribute : *node.mutable_attribute()) {
      if (attribute.ref_attr_name().empty()) {
        bound.Add(std::move(attribute));
      } else if (const auto found = arguments.find(attribute.ref_attr_name()); found != arguments.end()) {
        RETURN_IF_ERROR(budget.SpendOnCopy(*found->second, Message::kAttribute));
        file::Attribute& copy = *bound.Add() = *found->second;
        copy.set_name(attribute.name());
      }
    }
    node.mutable_attribute()->Swap(&bound);
    return absl::OkStatus();
  }
};

class Inliner {
 public:
  explicit Inliner(const file::Model& model) {
    for (const file::Function& function : model.functions())
      functions_[{function.domain(), function.name(), function.overload()}] = &function;
  }

  absl::Status Inline(file::Graph& graph, int depth) {
    Nodes result;
    for (file::Node& node : *graph.mutable_node()) RETURN_IF_ERROR(Append(std::move(node), depth, result));
    graph.mutable_node()->Swap(&result);
    return absl::OkStatus();
  }

 private:
  absl::Status Append(file::Node node, int depth, Nodes& result) {
    const auto found = functions_.find({node.domain(), node.op_type(), node.overload()});
    if (found == functions_.end()) {
      for (file::Attribute& attribute : *node.mutable_attribute()) {
        if (attribute.has_g()) RETURN_IF_ERROR(Inline(*attribute.mutable_g(), depth + 1));
      }
      result.Add(std::move(node));
      return absl::OkStatus();
    }
    const file::Function& function = *found->second;
    inlined_ += function.node_size() + 1;
    if (depth >= kMaxDepth || inlined_ > kMaxInlinedNodes) {
      return Invalid("the function ", function.name(), " calls itself, or functions nest deeper than ",
                     kMaxDepth, " or expand to more than ", kMaxInlinedNodes, " nodes");
    }
    if (node.input_size() > function.input_size() || node.output_size() > function.output_size())
      return Invalid("node \"", node.name(), "\" has more inputs or outputs than its function ",
                     function.name());

    RETURN_IF_ERROR(budget_.SpendOnCopy(function, Message::kFunction));
    Expansion expansion{budget_, absl::StrCat(function.name(), "#", inlined_, "/")};
    for (const auto* attributes : {&node.attribute(), &function.attribute_proto()}) {
      for (const file::Attribute& attribute : *attributes)
        expansion.arguments.emplace(attribute.name(), &attribute);
    }
    for (int i = 0; i < node.output_size(); ++i) {
      if (!node.output(i).empty()) expansion.names[function.output(i)] = node.output(i);
    }
    for (int i = 0; i < function.input_size(); ++i)
      expansion.names[function.input(i)] = i < node.input_size() ? node.input(i) : "";
    for (file::Node inner : function.node()) {
      RETURN_IF_ERROR(expansion.Adopt(inner));
      RETURN_IF_ERROR(Append(std::move(inner), depth + 1, result));
    }
    return absl::OkStatus();
  }

  std::map<std::tuple<std::string, std::string, std::string>, const file::Function*> functions_;
  int64_t inlined_ = 0;
  Budget budget_;
};

}  // namespace

absl::Status InlineFunctions(file::Model& model) { return Inliner(model).Inline(*model.mutable_graph(), 0); }

}  // namespace sluice::onnx

// Inlines the functions that a model defines for itself.
#include <algorithm>
#include <map>
#include <tuple>

#include "core/status.h"
#include "job/onnx/stored.h"

namespace sluice::onnx {
namespace {

using Nodes = google::protobuf::RepeatedPtrField<file::Node>;

// A few functions that each call the next twice would otherwise fill the memory.
constexpr int kMaxDepth = 64;
constexpr int64_t kMaxInlinedNodes = 1 << 18;

const file::Attribute* Find(const google::protobuf::RepeatedPtrField<file::Attribute>& attributes,
                            const std::string& name) {
  const auto found = std::ranges::find(attributes, name, &file::Attribute::name);
  return found == attributes.end() ? nullptr : &*found;
}

// Gives `node` the caller's attributes in place of its references to them.
void BindAttributes(const file::Node& call, const file::Function& function, file::Node& node) {
  google::protobuf::RepeatedPtrField<file::Attribute> bound;
  for (const file::Attribute& attribute : node.attribute()) {
    const file::Attribute* value = &attribute;
    if (!attribute.ref_attr_name().empty()) {
      value = Find(call.attribute(), attribute.ref_attr_name());
      if (value == nullptr) value = Find(function.attribute_proto(), attribute.ref_attr_name());
    }
    if (value == nullptr) continue;
    file::Attribute& copy = *bound.Add() = *value;
    copy.set_name(attribute.name());
  }
  node.mutable_attribute()->Swap(&bound);
}

// One use of a function.
struct Expansion {
  const file::Node& call;
  const file::Function& function;
  std::string prefix;
  std::map<std::string, std::string> names{{"", ""}};

  void Rename(std::string& name) { name = names.try_emplace(name, prefix + name).first->second; }

  // Turns a copy of one of the function's nodes into a node of the caller's graph.
  void Adopt(file::Node& node) {
    for (std::string& name : *node.mutable_input()) Rename(name);
    for (std::string& name : *node.mutable_output()) Rename(name);
    if (!node.name().empty()) node.set_name(prefix + node.name());
    for (file::Attribute& attribute : *node.mutable_attribute()) {
      if (!attribute.has_g()) continue;
      file::Graph& graph = *attribute.mutable_g();
      for (file::Port& port : *graph.mutable_input()) Rename(*port.mutable_name());
      for (file::Port& port : *graph.mutable_output()) Rename(*port.mutable_name());
      for (file::Tensor& tensor : *graph.mutable_initializer()) Rename(*tensor.mutable_name());
      for (file::Node& inner : *graph.mutable_node()) Adopt(inner);
    }
    BindAttributes(call, function, node);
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

    Expansion expansion{node, function, absl::StrCat(function.name(), "#", inlined_, "/")};
    for (int i = 0; i < node.output_size(); ++i) {
      if (!node.output(i).empty()) expansion.names[function.output(i)] = node.output(i);
    }
    for (int i = 0; i < function.input_size(); ++i)
      expansion.names[function.input(i)] = i < node.input_size() ? node.input(i) : "";
    for (file::Node inner : function.node()) {
      expansion.Adopt(inner);
      RETURN_IF_ERROR(Append(std::move(inner), depth + 1, result));
    }
    return absl::OkStatus();
  }

  std::map<std::tuple<std::string, std::string, std::string>, const file::Function*> functions_;
  int64_t inlined_ = 0;
};

}  // namespace

absl::Status InlineFunctions(file::Model& model) { return Inliner(model).Inline(*model.mutable_graph(), 0); }

}  // namespace sluice::onnx

#include "core/graph/graph.h"

#include <glog/logging.h>

#include <algorithm>

#include "absl/strings/str_join.h"
#include "core/base/names.h"
#include "core/base/status.h"

namespace sluice {
namespace {

// Far beyond any memory, yet sums of many such sizes stay within 64 bits.
constexpr int64_t kMaxElements = int64_t{1} << 48;

absl::Status CheckShape(const Shape& shape) {
  int64_t count = 1;
  for (const int64_t size : shape) {
    if (size < 0) return Invalid("the shape ", ToString(shape), " has a negative size");
    if (__builtin_mul_overflow(count, std::max<int64_t>(size, 1), &count) || count > kMaxElements) {
      return Invalid("the shape ", ToString(shape), " has more than 2^48 elements");
    }
  }
  return absl::OkStatus();
}

}  // namespace

std::string ToString(const Origin& origin) {
  if (origin.scope.empty() || origin.location.empty()) return origin.scope + origin.location;
  return absl::StrCat(origin.scope, " (", origin.location, ")");
}

ValueId Graph::NewValue(TensorType type, Sharding sharding) {
  if (const absl::Status status = CheckShape(type.shape); !status.ok()) {
    Fail(status);
    type.shape.clear();
  }
  values_.push_back({std::move(type), std::move(sharding)});
  return static_cast<ValueId>(values_.size() - 1);
}

ValueId Graph::AddInput(const std::string& name, TensorType type) {
  inputs.push_back({.name = name, .value = NewValue(std::move(type))});
  return inputs.back().value;
}

ValueId Graph::AddConstant(Tensor tensor) {
  const ValueId value = NewValue({tensor.dtype(), tensor.shape()});
  constants.push_back({value, std::move(tensor)});
  return value;
}

ValueId Graph::AddVariable(const std::string& name, TensorType type, Variable::Kind kind,
                           Initializer initializer) {
  variables.push_back({name, kind, std::move(initializer), NewValue(std::move(type))});
  return variables.back().value;
}

ValueIds Graph::Add(const OpDef& op, const ValueIds& operands, Attrs attrs, size_t output_count) {
  ValueIds failed(output_count, kNoValue);
  CHECK(attrs.Holds(op.attrs)) << op.name << " cannot take " << ToString(attrs);
  if (const Shape* shape = attrs.shape()) Fail(CheckShape(*shape));
  if (!status_.ok()) return failed;

  Node node{&op, operands, {}, std::move(attrs), origin};
  absl::StatusOr<std::vector<TensorType>> types = op.infer(SpecOf(node));
  if (!types.ok()) {
    Fail(types.status());
    return failed;
  }
  CHECK_EQ(types->size(), output_count) << op.name;
  for (TensorType& type : *types) node.outputs.push_back(NewValue(std::move(type)));
  return nodes.emplace_back(std::move(node)).outputs;
}

ValueId Graph::Add(const OpDef& op, const ValueIds& operands, Attrs attrs) {
  return Add(op, operands, std::move(attrs), 1)[0];
}

void Graph::Fail(const absl::Status& status) {
  if (status_.ok() && !status.ok()) status_ = Annotate(ToString(origin), status);
}

TensorType Graph::type(ValueId value) const { return value == kNoValue ? TensorType{} : values_[value].type; }

KernelSpec Graph::SpecOf(const Node& node) const {
  KernelSpec spec{.op = node.op, .attrs = node.attrs};
  for (const ValueId input : node.inputs) spec.inputs.push_back(type(input));
  for (const ValueId output : node.outputs) spec.outputs.push_back(type(output));
  return spec;
}

ValueIds Graph::Sources() const {
  ValueIds sources;
  for (const GraphInput& input : inputs) sources.push_back(input.value);
  for (const GraphConstant& constant : constants) sources.push_back(constant.value);
  for (const Variable& variable : variables) sources.push_back(variable.value);
  return sources;
}

std::vector<ValueId*> Graph::Results() {
  std::vector<ValueId*> results;
  results.reserve(outputs.size() + variables.size());
  for (GraphOutput& output : outputs) results.push_back(&output.value);
  for (Variable& variable : variables) {
    if (variable.updated != kNoValue) results.push_back(&variable.updated);
  }
  return results;
}

ValueIds Graph::ResultValues() const {
  ValueIds values;
  for (const ValueId* result : const_cast<Graph*>(this)->Results()) values.push_back(*result);
  return values;
}

std::vector<int> Graph::Producers() const {
  std::vector<int> producers(values_.size(), -1);
  for (size_t index = 0; index < nodes.size(); ++index) {
    for (const ValueId output : nodes[index].outputs) producers[output] = static_cast<int>(index);
  }
  return producers;
}

std::vector<int> Graph::Stages() const {
  std::vector<int> stages(value_count(), kEveryStage);
  for (const Variable& variable : variables) stages[variable.value] = variable.stage;
  for (const Node& node : nodes) {
    for (const ValueId output : node.outputs) stages[output] = node.origin.stage;
  }
  return stages;
}

std::vector<std::vector<int>> Graph::Consumers() const {
  std::vector<std::vector<int>> consumers(values_.size());
  for (size_t index = 0; index < nodes.size(); ++index) {
    for (const ValueId input : nodes[index].inputs) consumers[input].push_back(static_cast<int>(index));
  }
  for (const ValueId result : ResultValues()) consumers[result].push_back(kResult);
  return consumers;
}

std::string ToString(const Graph& graph) {
  const auto name = [](std::string* out, ValueId value) { absl::StrAppend(out, "%", value); };
  const auto declare = [&](std::string* out, ValueId value) {
    const ValueInfo& info = graph.info(value);
    absl::StrAppend(out, "%", value, ":", ToString(info.type), info.sharding.empty() ? "" : "@",
                    ToString(info.sharding));
  };
  std::string text;
  const auto source = [&](ValueId value, std::string_view kind, std::string_view label) {
    declare(&text, value);
    absl::StrAppend(&text, " = ", kind, label, "\n");
  };
  for (const GraphInput& input : graph.inputs) source(input.value, "input ", input.name);
  for (const GraphConstant& constant : graph.constants) source(constant.value, "constant", "");
  for (const Variable& variable : graph.variables) source(variable.value, "variable ", variable.name);
  for (const Node& node : graph.nodes) {
    constexpr std::string_view kRoles[] = {"forward", "backward", "update"};
    absl::StrAppend(&text, absl::StrJoin(node.outputs, ", ", declare), " = ", node.op->name, "(",
                    absl::StrJoin(node.inputs, ", ", name), ") ", ToString(node.attrs), "  # ",
                    kRoles[static_cast<size_t>(node.origin.role)],
                    node.origin.rate == Rate::kOnce ? " once " : " ",
                    node.origin.stage > 0 ? absl::StrCat("stage ", node.origin.stage, " ") : "",
                    ToString(node.origin), "\n");
  }
  for (const Variable& variable : graph.variables) {
    if (variable.updated != kNoValue)
      absl::StrAppend(&text, "update ", variable.name, " = %", variable.updated, "\n");
  }
  for (const GraphOutput& output : graph.outputs)
    absl::StrAppend(&text, "output ", output.name, " = %", output.value, "\n");
  return text;
}

absl::Status MatchesNothing(std::string_view what, const std::string& pattern, std::string_view things,
                            const std::vector<std::string>& names) {
  // From all over the model.
  constexpr size_t kMostShown = 8;
  std::vector<std::string> shown(std::min(kMostShown, names.size()));
  for (size_t i = 0; i < shown.size(); ++i)
    shown[i] = names[i * (names.size() - 1) / std::max<size_t>(shown.size() - 1, 1)];
  return Invalid("the ", what, " pattern \"", pattern, "\" matches no ", things,
                 "; it must match whole names, ",
                 shown.empty() ? "" : absl::StrCat("such as \"", absl::StrJoin(shown, "\", \""), "\", "),
                 "with * for any text");
}

absl::Status CheckMatchesParameter(const Graph& graph, std::string_view what, const std::string& pattern) {
  std::vector<std::string> names;
  for (const Variable& variable : graph.variables) {
    if (variable.kind != Variable::Kind::kParameter) continue;
    if (NameMatches(pattern, names.emplace_back(variable.name))) return absl::OkStatus();
  }
  return MatchesNothing(what, pattern, "parameter", names);
}

}  // namespace sluice

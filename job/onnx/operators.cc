#include "job/onnx/operators.h"

#include <algorithm>
#include <map>

#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "core/base/status.h"

namespace sluice::onnx {
namespace {

std::vector<std::string_view> Words(std::string_view text, char separator) {
  return absl::StrSplit(text, separator, absl::SkipEmpty());
}

std::string Letters(std::string_view inputs) {
  std::string letters(inputs);
  std::erase_if(letters, [](char c) { return c == '|' || c == '*'; });
  return letters;
}

absl::Status CheckInputs(const FileNode& node) {
  const std::string_view inputs = node.op->inputs;
  const bool variadic = inputs.ends_with('*');
  const size_t most = Letters(inputs).size();
  const size_t least = std::min(inputs.find('|'), most);
  const size_t count = node.inputs.size();
  if (count < least || (count > most && !variadic)) {
    return Invalid("it has ", count, " inputs, but takes ", least,
                   variadic        ? " or more"
                   : least == most ? ""
                                   : absl::StrCat(" to ", most));
  }
  for (size_t i = 0; i < (variadic && least > 0 ? count : least); ++i) {
    if (node.inputs[i].empty()) return Invalid("its input ", i, " is required");
  }
  return absl::OkStatus();
}

absl::Status CheckAttribute(const std::string& name, const Attribute& value, std::string_view kind) {
  const auto require = [&](bool holds, std::string_view what) {
    return holds ? absl::OkStatus() : Invalid("its attribute ", name, " must be ", what);
  };
  if (kind.empty()) return Invalid("its attribute ", name, " is not supported");
  if (kind.front() == '=') {
    const auto* text = std::get_if<std::string>(&value);
    RETURN_IF_ERROR(require(text != nullptr, "text"));
    return require(
        std::ranges::count(Words(kind.substr(1), '|'), *text) > 0,
        absl::StrCat("one of ", absl::StrReplaceAll(kind.substr(1), {{"|", ", "}}), ", not \"", *text, "\""));
  }
  if (kind.back() == 's') return require(std::holds_alternative<std::string>(value), "text");
  if (kind.back() == 'I') return require(std::holds_alternative<Shape>(value), "a list of integers");
  if (kind.back() == 'f') return require(std::holds_alternative<double>(value), "a float");
  if (kind.back() == 'g')
    return require(std::holds_alternative<std::shared_ptr<const Subgraph>>(value), "a graph");
  if (kind.back() == 't') return require(std::holds_alternative<Tensor>(value), "a tensor");
  RETURN_IF_ERROR(require(std::holds_alternative<int64_t>(value), "an integer"));
  return kind.back() == 'e' ? StoredType(std::get<int64_t>(value)).status() : absl::OkStatus();
}

}  // namespace

Use Operator::UseOf(size_t input) const {
  const std::string letters = Letters(inputs);
  return static_cast<Use>(letters[std::min(input, letters.size() - 1)]);
}

std::string_view Operator::KindOf(std::string_view attribute) const {
  for (const std::string_view word : Words(attributes, ' ')) {
    if (word.substr(0, word.find_first_of(":=")) == attribute) return word.substr(attribute.size());
  }
  return {};
}

const Operator* FindOperator(std::string_view name) {
  static const auto* const kTable = [] {
    auto* table = new std::map<std::string_view, Operator>;
    for (const auto family :
         {ElementwiseOperators, ShapeOperators, IndexingOperators, ReductionOperators, LayerOperators,
          WindowOperators, SamplingOperators, ControlOperators, EinsumOperators, LossOperators,
          RandomOperators, RecurrentOperators, RegionOperators, SelectionOperators}) {
      for (const Operator& op : family()) table->emplace(op.name, op);
    }
    return table;
  }();
  const auto found = kTable->find(name);
  return found == kTable->end() ? nullptr : &found->second;
}

bool IsOneOf(const FileNode& node, std::initializer_list<std::string_view> types) {
  return std::ranges::count(types, node.type) > 0;
}

bool IsRandom(const FileNode& node) {
  return node.type.starts_with("Random") || IsOneOf(node, {"Bernoulli", "Dropout", "Multinomial"});
}

bool Rearranges(const FileNode& node) {
  return IsOneOf(node, {"Cast", "Expand", "Flatten", "Identity", "Reshape", "Squeeze", "Tile", "Transpose",
                        "Unsqueeze"});
}

absl::Status CheckNode(const FileNode& node) {
  const Operator& op = *node.op;
  RETURN_IF_ERROR(CheckInputs(node));
  if (node.outputs.empty()) return Invalid("it has no output");
  if (node.outputs.size() > op.max_outputs)
    return Invalid("it has ", node.outputs.size(), " outputs, but gives at most ", op.max_outputs);
  for (const auto& [name, value] : node.attributes)
    RETURN_IF_ERROR(CheckAttribute(name, value, op.KindOf(name)));
  for (const std::string_view word : Words(op.attributes, ' ')) {
    const size_t end = word.find(":!");
    if (end != std::string_view::npos && !node.attributes.contains(word.substr(0, end)))
      return Invalid("its attribute ", word.substr(0, end), " is required");
  }
  return absl::OkStatus();
}

}  // namespace sluice::onnx

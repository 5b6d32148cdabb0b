// Operators as earlier opsets had them.
#include <algorithm>

#include "absl/strings/str_cat.h"
#include "job/onnx/operators.h"

namespace sluice::onnx {
namespace {

// An attribute that became an input.
struct Moved {
  std::string_view type;
  int64_t until;
  const char* attribute;
  size_t input;
};
constexpr Moved kMovedAttributes[] = {
    {"Clip", 11, "min", 1},      {"Clip", 11, "max", 2},   {"Dropout", 12, "ratio", 1},
    {"Pad", 11, "pads", 1},      {"Pad", 11, "value", 2},  {"Slice", 10, "starts", 1},
    {"Slice", 10, "ends", 2},    {"Slice", 10, "axes", 3}, {"Split", 13, "split", 1},
    {"Squeeze", 13, "axes", 1},  {"TopK", 10, "k", 1},     {"Unsqueeze", 13, "axes", 1},
    {"Upsample", 9, "scales", 1}};

class Upgrader {
 public:
  Upgrader(FileNode& node, int64_t opset) : node_(node), opset_(opset) {}

  std::vector<FileNode> Run() && {
    if (opset_ < 7) DropOldSwitches();
    for (const Moved& moved : kMovedAttributes) {
      if (node_.type == moved.type && opset_ < moved.until) MakeInput(moved);
    }
    if (node_.type == "BatchNormalization" && opset_ < 9 && Is("spatial", 1))
      node_.attributes.erase("spatial");
    if (node_.type == "Scatter") node_.type = "ScatterElements";
    if (node_.type == "RoiAlign" && opset_ < 16) node_.attributes[kCoordinates] = "output_half_pixel";
    if (node_.type == "Upsample" || (node_.type == "Resize" && opset_ < 11)) {
      node_.type = "Resize";
      node_.inputs.insert(node_.inputs.begin() + (node_.inputs.empty() ? 0 : 1), "");
      node_.attributes[kCoordinates] = "asymmetric";
      node_.attributes["nearest_mode"] = "floor";
    }
    return std::move(before_);
  }

 private:
  static constexpr char kCoordinates[] = "coordinate_transformation_mode";

  bool Is(const char* attribute, int64_t value) const {
    const auto found = node_.attributes.find(attribute);
    const int64_t* number = found == node_.attributes.end() ? nullptr : std::get_if<int64_t>(&found->second);
    return number != nullptr && *number == value;
  }

  // A node whose result becomes that input.
  FileNode& Feed(size_t input, const char* type, std::vector<std::string> inputs) {
    const auto named = std::ranges::max_element(node_.outputs);
    const std::string name = absl::StrCat(named == node_.outputs.end() ? "" : *named, "#input", input);
    node_.inputs.resize(std::max(node_.inputs.size(), input + 1));
    node_.inputs[input] = name;
    return before_.emplace_back(node_.name, type, FindOperator(type), std::move(inputs), std::vector{name});
  }

  void MakeInput(const Moved& moved) {
    auto given = node_.attributes.extract(moved.attribute);
    if (given.empty()) return;
    const Attribute& value = given.mapped();
    const char* kind = std::holds_alternative<Shape>(value)     ? "value_ints"
                       : std::holds_alternative<int64_t>(value) ? "value_int"
                       : std::holds_alternative<double>(value)  ? "value_float"
                                                                : "value";
    Feed(moved.input, "Constant", {}).attributes[kind] = value;
  }

  void DropOldSwitches() {
    if (node_.type == "Dropout" && Is("is_test", 1)) node_.attributes["ratio"] = 0.0;
    if (node_.type == "PRelu") node_.attributes["axis"] = int64_t{1};
    const bool broadcasts = IsOneOf(
        node_, {"Add", "And", "Div", "Equal", "Greater", "Less", "Mul", "Or", "PRelu", "Pow", "Sub", "Xor"});
    if (broadcasts && node_.inputs.size() == 2 && node_.attributes.contains("axis"))
      Feed(1, "sluice.Align", {node_.inputs[1], node_.inputs[0]})
          .attributes.insert(node_.attributes.extract("axis"));
    for (const char* attribute : {"broadcast", "is_test", "output_sequence"})
      node_.attributes.erase(attribute);
  }

  FileNode& node_;
  int64_t opset_;
  std::vector<FileNode> before_;
};

}  // namespace

std::vector<FileNode> Upgrade(FileNode& node, int64_t opset) { return Upgrader(node, opset).Run(); }

}  // namespace sluice::onnx

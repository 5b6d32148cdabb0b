// The table of ONNX operators. Each family's rows stand beside its lowerings.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "core/graph/op.h"
#include "job/onnx/network.h"

namespace sluice::onnx {

class Call;

// At least the outputs that the node names.
using Lowered = absl::StatusOr<ValueIds>;

// What an operator does with an input. From this follows which initialisers are trained.
enum class Use : char {
  kData = 'x',
  kWeight = 'w',     // Data that is typically a layer's weight.
  kStatistic = 'r',  // A running statistic.
  kBound = 'b',      // Data, but an initialiser here is a setting such as an exponent.
  kNoGradient = 'n',
  kEvaluated = 'e',  // Its values must be known when the model is compiled.
  kSelecting = 's',  // Likewise, but in a predictor the rest of the model can wait for them.
  kTypeOnly = 't',
  kSequence = 'q',  // Data that is a list of tensors.
};

struct Operator {
  std::string_view name;
  // A Use for each input. Those after a '|' are optional, and a '*' repeats the last.
  std::string_view inputs;
  // Null for If and Loop, which the importer unrolls.
  Lowered (*lower)(Call& call) = nullptr;
  // Words such as "axis:i". The kinds are i (integer), I (integers), f (float), s (any text), t (tensor), g
  // (graph) and e (element type), in front of which a '!' requires the attribute. "mode=a|b" is text, by
  // default the first.
  std::string_view attributes;
  size_t max_outputs = 1;
  // Its lowering gets f32 in place of 16-bit floats, and its first output is cast back.
  bool widens = false;

  Use UseOf(size_t input) const;
  // What follows the name in `attributes`, or nothing.
  std::string_view KindOf(std::string_view attribute) const;
};

inline constexpr bool kWidens = true;

// Null if there is none of that name.
const Operator* FindOperator(std::string_view name);
// Gives a node of an earlier opset the form that its operator has now, and returns the nodes that must come
// before it. What still differs is left to the lowerings. In old_opsets.cc.
std::vector<FileNode> Upgrade(FileNode& node, int64_t opset);
// Whether the node has the inputs, outputs and attributes that its operator takes.
absl::Status CheckNode(const FileNode& node);
// Whether the specification allows this type for that input. Each operator has a place in element_types.cc.
absl::Status CheckElementType(const Operator& op, size_t input, DType dtype);

// Whether its result has the elements of its first input, each once or more, perhaps in another type.
bool Rearranges(const FileNode& node);
bool IsRandom(const FileNode& node);
bool IsOneOf(const FileNode& node, std::initializer_list<std::string_view> types);

std::vector<Operator> ElementwiseOperators();
std::vector<Operator> ShapeOperators();
std::vector<Operator> IndexingOperators();
std::vector<Operator> ReductionOperators();
std::vector<Operator> LayerOperators();
std::vector<Operator> WindowOperators();
std::vector<Operator> SamplingOperators();
std::vector<Operator> ControlOperators();
std::vector<Operator> EinsumOperators();
std::vector<Operator> LossOperators();
std::vector<Operator> RandomOperators();
std::vector<Operator> RecurrentOperators();
std::vector<Operator> RegionOperators();
std::vector<Operator> SelectionOperators();

}  // namespace sluice::onnx

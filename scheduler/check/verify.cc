#include "scheduler/check/verify.h"

#include <algorithm>

#include "core/base/status.h"

namespace sluice {
namespace {

enum class Known : uint8_t { kUndefined, kEachStep, kOnce };

absl::Status VerifyNode(const Graph& graph, const Node& node, std::vector<Known>& known) {
  for (const ValueId input : node.inputs) {
    if (input == kNoValue || known[input] == Known::kUndefined)
      return Failed("%", input, " is read before it is made");
    if (node.origin.rate == Rate::kOnce && known[input] != Known::kOnce) {
      return Failed("it runs once, but %", input, " changes with each step");
    }
  }
  KernelSpec spec = graph.SpecOf(node);
  const std::vector<TensorType> actual = std::exchange(spec.outputs, {});
  ASSIGN_OR_RETURN(const std::vector<TensorType> expected, node.op->infer(spec));
  const auto alike = [](const TensorType& a, const TensorType& b) {
    return a.dtype == b.dtype && a.shape == b.shape;
  };
  if (!std::ranges::equal(actual, expected, alike)) {
    return Failed("its outputs break the shape rule: ", ToString(graph.SpecOf(node)));
  }
  for (const ValueId output : node.outputs) {
    if (known[output] != Known::kUndefined) return Failed("%", output, " is made twice");
    known[output] = node.origin.rate == Rate::kOnce ? Known::kOnce : Known::kEachStep;
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status Verify(const Graph& graph) {
  std::vector<Known> known(graph.value_count());
  for (const GraphInput& input : graph.inputs) known[input.value] = Known::kEachStep;
  for (const GraphConstant& constant : graph.constants) known[constant.value] = Known::kOnce;
  for (const Variable& variable : graph.variables) {
    known[variable.value] = variable.updated == kNoValue ? Known::kOnce : Known::kEachStep;
  }
  for (const Node& node : graph.nodes) {
    if (const absl::Status status = VerifyNode(graph, node, known); !status.ok()) {
      return Failed(node.op->name, " at ", ToString(node.origin), ": ", status.message());
    }
  }
  for (const ValueId result : graph.ResultValues()) {
    if (result == kNoValue || known[result] == Known::kUndefined)
      return Failed("nothing makes the result %", result);
  }
  for (const Variable& variable : graph.variables) {
    if (variable.updated == kNoValue) continue;
    const TensorType& before = graph.info(variable.value).type;
    const TensorType& after = graph.info(variable.updated).type;
    if (before.dtype != after.dtype || before.shape != after.shape) {
      return Failed(variable.name, " is ", ToString(before), " but is updated to ", ToString(after));
    }
  }
  return absl::OkStatus();
}

}  // namespace sluice

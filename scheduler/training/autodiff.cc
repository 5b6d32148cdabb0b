#include <algorithm>
#include <ranges>

#include "absl/strings/str_join.h"
#include "core/base/status.h"
#include "core/ops/build.h"
#include "core/ops/ops.h"
#include "scheduler/rewrite/precision.h"
#include "scheduler/training/passes.h"

namespace sluice {
namespace {

absl::StatusOr<ValueId> FindLoss(const Graph& graph, const std::string& name) {
  const auto output = std::ranges::find(graph.outputs, name, &GraphOutput::name);
  if (output == graph.outputs.end()) {
    const auto print = [](std::string* out, const GraphOutput& each) { out->append(each.name); };
    return Invalid("the model has no output \"", name,
                   "\" to minimise; it has: ", absl::StrJoin(graph.outputs, ", ", print));
  }
  const TensorType type = graph.type(output->value);
  if (type.dtype != DType::kF32 || type.size() != 1) {
    return Invalid("the loss \"", name, "\" is ", ToString(type), ", but must be one f32");
  }
  return output->value;
}

// For each value, whether it is a parameter that is not frozen.
absl::StatusOr<std::vector<bool>> FindTrained(const Graph& graph, const Training& training) {
  std::vector<bool> trained(graph.value_count());
  bool any = false;
  for (const Variable& variable : graph.variables) {
    if (variable.kind != Variable::Kind::kParameter) continue;
    any = true;
    trained[variable.value] = !training.Freezes(variable.name);
  }
  if (!any) return Invalid("the model has no parameter to train");
  return trained;
}

bool Narrows(const Graph& graph, const Node& node) {
  const ValueId source = SourceOfCast(graph, node);
  return source != kNoValue && graph.type(source).dtype == DType::kF32;
}

// 16-bit values, however viewed or placed, whose gradients are f32 all the same.
struct NarrowValues {
  explicit NarrowValues(const Graph& graph) : copies(graph.value_count()), parameters(graph.value_count()) {
    for (const Variable& variable : graph.variables)
      parameters[variable.value] = graph.type(variable.value).dtype != DType::kF32;
    for (const Node& node : graph.nodes) {
      const bool computes = node.op->kind == OpKind::kKernel;
      copies[node.outputs[0]] = computes ? Narrows(graph, node) : copies[node.inputs[0]];
      parameters[node.outputs[0]] = !computes && parameters[node.inputs[0]];
    }
  }

  bool Has(ValueId value) const { return copies[value] || parameters[value]; }
  // Whether the node only casts to or from such a value, so that its gradient passes unchanged.
  bool OnlyCasts(const Graph& graph, const Node& node) const {
    const ValueId source = SourceOfCast(graph, node);
    return Narrows(graph, node) || (source != kNoValue && parameters[source]);
  }

  std::vector<bool> copies;  // Of f32 values.
  std::vector<bool> parameters;
};

// A gradient as f32. If a product among the nodes from `first` on makes it, that stores its sums
// unrounded, which also keeps any sum over ranks from coming before the cast.
ValueId Widened(Graph& graph, size_t first, ValueId gradient) {
  for (size_t index = first; index < graph.nodes.size(); ++index) {
    Node node = graph.nodes[index];  // A copy, since the list grows.
    if (node.op->precision != PrecisionClass::kLow || node.outputs != ValueIds{gradient}) continue;
    // Each token has several such rows, which would be twice the bytes. Autocast rounds them too.
    if (node.op == &ops::kRoutedMatMul) break;
    node.attrs.As<ops::Rounding>().f32_result = true;
    const ValueId wide = graph.Add(*node.op, node.inputs, node.attrs);
    if (graph.type(wide).dtype == DType::kF32) return wide;
    break;
  }
  return ops::Convert(graph, gradient, DType::kF32);
}

void Backpropagate(Graph& graph, size_t forward_nodes, const std::vector<bool>& varies, ValueIds& grads) {
  const NarrowValues narrow(graph);
  for (size_t index = forward_nodes; index-- > 0;) {
    const Node node = graph.nodes[index];  // A copy, since the list grows.
    GradientRequest request{.node = node};
    for (const ValueId output : node.outputs) request.output_grads.push_back(grads[output]);
    for (const ValueId input : node.inputs) request.wanted.push_back(varies[input]);
    if (std::ranges::count(request.output_grads, kNoValue) == std::ssize(node.outputs)) continue;

    graph.origin = {node.origin.scope, node.origin.location, Role::kBackward};
    graph.origin.stage = node.origin.stage;
    const size_t first = graph.nodes.size();
    const ValueIds input_grads =
        narrow.OnlyCasts(graph, node) ? request.output_grads : node.op->gradient(graph, request);
    const ops::Rounding* rounding = node.attrs.Find<ops::Rounding>();
    for (Node& added : graph.nodes | std::views::drop(first)) {
      if (rounding != nullptr && added.op->precision == PrecisionClass::kLow)
        added.attrs.As<ops::Rounding>().tf32 = rounding->tf32;
    }
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      if (!request.wanted[i] || input_grads[i] == kNoValue) continue;
      // An op may give a 16-bit operand's gradient in f32.
      const ValueId term = narrow.Has(node.inputs[i])
                               ? Widened(graph, first, input_grads[i])
                               : ops::Convert(graph, input_grads[i], graph.type(node.inputs[i]).dtype);
      ValueId& sum = grads[node.inputs[i]];
      sum = sum == kNoValue ? term : ops::Map(graph, ScalarOp::kAdd, {sum, term});
    }
  }
}

absl::StatusOr<std::vector<ParameterGradient>> Differentiate(Graph& graph, const Training& training,
                                                             Precision precision) {
  ASSIGN_OR_RETURN(const ValueId loss, FindLoss(graph, training.loss));
  ASSIGN_OR_RETURN(std::vector<bool> varies, FindTrained(graph, training));
  for (const Node& node : graph.nodes) {
    if (node.op->gradient == nullptr) continue;
    if (std::ranges::none_of(node.inputs, [&](ValueId input) { return varies[input]; })) continue;
    for (const ValueId output : node.outputs) varies[output] = IsFloat(graph.info(output).type.dtype);
  }
  const bool freezes = !training.frozen.empty() || !training.trainable.empty();
  absl::Status nothing_to_train =
      WithCause({freezes ? Cause::Kind::kFreeze : Cause::Kind::kOther},
                Invalid("nothing to train: the loss \"", training.loss, "\" depends on no parameter",
                        freezes ? " that is not frozen" : ""));
  if (!varies[loss]) return nothing_to_train;

  const size_t forward_nodes = graph.nodes.size();
  graph.origin = {.scope = training.loss, .role = Role::kBackward};
  const ValueId seed = precision == Precision::kF16
                           ? ops::Reshape(graph, LossScale(graph, training), graph.shape(loss))
                           : ops::Fill(graph, graph.shape(loss), DType::kF32, 1);
  ValueIds grads(graph.value_count(), kNoValue);
  grads[loss] = seed;
  Backpropagate(graph, forward_nodes, varies, grads);

  std::vector<ParameterGradient> gradients;
  for (size_t index = 0; index < graph.variables.size(); ++index) {
    if (const ValueId grad = grads[graph.variables[index].value]; grad != kNoValue)
      gradients.push_back({index, grad});
  }
  if (gradients.empty()) return nothing_to_train;
  return gradients;
}

}  // namespace

std::vector<ParameterGradient> Autodiff(Graph& graph, const Training& training, Precision precision) {
  absl::StatusOr<std::vector<ParameterGradient>> gradients = Differentiate(graph, training, precision);
  for (const Node& node : graph.nodes) {
    if (node.op->flops != nullptr && graph.status().ok())
      graph.model_flops += node.op->flops(graph.SpecOf(node));
  }
  graph.origin = {};
  graph.Fail(gradients.status());
  return std::move(gradients).value_or(std::vector<ParameterGradient>());
}

}  // namespace sluice

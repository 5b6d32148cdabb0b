#include "job/custom_op.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <set>

#include "core/ops/build.h"
#include "core/ops/collectives.h"
#include "core/ops/given_gradient.h"
#include "core/ops/ops.h"
#include "job/ops.h"
#include "job/record/recorder.h"

namespace sluice {
namespace {

using Values = std::vector<Value>;

// `result` as one node, if those that made it, from the node `first` on, are all elementwise.
ValueId AsOneExpression(Graph& graph, size_t first, ValueId result) {
  bool all = true;
  const ValueIds joined = ops::AsOneNode(graph, first, {result}, [&](const Node& node) {
    all = all && node.op == &ops::kElementwise;
    return all;
  });
  return all ? joined[0] : result;
}

// One application of an op.
class Call {
 public:
  Call(const CustomOp& op, Recorder& recorder)
      : op_(op), recorder_(recorder), graph_(recorder.graph()), origin_(graph_.origin) {}

  Value Run(const Values& inputs) {
    if (!op_.forward) return Refuse("has no forward function");
    if (inputs.empty()) return Refuse("needs at least one input");
    ValueIds ids;
    for (const Value input : inputs) ids.push_back(recorder_.Id(input));
    if (!op_.gradient || !recorder_.differentiates()) return recorder_.Wrap(Forward(ids));

    // The place is taken first, since the op's functions may call other ops.
    const int64_t index = std::ssize(graph_.given_gradients);
    graph_.given_gradients.emplace_back();
    for (ValueId& id : ids) id = graph_.Add(ops::kOpInput, {id}, ops::MarkAttrs{index});
    const size_t first = graph_.nodes.size();
    const ValueId result = Forward(ids);
    RequireClosed("forward", first, ids, {result});
    if (const DType dtype = graph_.type(result).dtype; !IsFloat(dtype))
      return Refuse("gives ", NameOf(dtype), ", but only floats can have a gradient");
    GivenGradient gradient = RecordGradient(ids, result);
    graph_.given_gradients[index] = std::move(gradient);
    return recorder_.Wrap(graph_.Add(ops::kOpResult, {result}, ops::MarkAttrs{index}));
  }

 private:
  template <typename... Parts>
  Value Refuse(const Parts&... parts) {
    graph_.origin = origin_;
    return recorder_.Refuse("the op \"", op_.name, "\" ", parts...);
  }

  Values Wrapped(const ValueIds& ids) {
    Values values;
    for (const ValueId id : ids) values.push_back(recorder_.Wrap(id));
    return values;
  }

  ValueId Forward(const ValueIds& inputs) {
    const size_t first = graph_.nodes.size();
    const Value result = op_.forward(Wrapped(inputs));
    graph_.origin = origin_;
    return AsOneExpression(graph_, first, recorder_.Id(result));
  }

  // Any other value would lose its gradient in silence. Returns the constants that are read.
  std::vector<GraphConstant> RequireClosed(std::string_view function, size_t first, const ValueIds& arguments,
                                           const ValueIds& results) {
    std::set<ValueId> read(results.begin(), results.end());
    for (const Node& node : graph_.nodes | std::views::drop(first) | std::views::reverse) {
      for (const ValueId output : node.outputs) read.erase(output);
      read.insert(node.inputs.begin(), node.inputs.end());
    }
    for (const ValueId argument : arguments) read.erase(argument);
    read.erase(kNoValue);
    std::vector<GraphConstant> constants;
    for (const GraphConstant& constant : graph_.constants) {
      if (read.erase(constant.value) > 0) constants.push_back(constant);
    }
    if (!read.empty()) {
      Refuse("has a gradient of its own, but its ", function, " function reads a tensor ",
             ToString(graph_.type(*read.begin())), " that is none of its arguments; pass that as an input");
    }
    return constants;
  }

  GivenGradient RecordGradient(const ValueIds& inputs, ValueId result) {
    GivenGradient given{.arguments = {result, result}};
    given.arguments.insert(given.arguments.end(), inputs.begin(), inputs.end());
    for (ValueId& argument : given.arguments) argument = graph_.NewValue(graph_.type(argument));
    const Values arguments = Wrapped(given.arguments);
    const size_t first = graph_.nodes.size();
    const size_t rules = graph_.index_rules.size();
    const Gradients gradients =
        op_.gradient({arguments.begin() + 2, arguments.end()}, arguments[1], arguments[0]);
    graph_.origin = origin_;
    if (gradients.size() != inputs.size())
      Refuse("must give a gradient or std::nullopt for each input: ", inputs.size(), ", not ",
             gradients.size());
    for (size_t i = 0; i < inputs.size() && graph_.status().ok(); ++i) {
      const std::optional<Value>& gradient = gradients[i];
      given.results.push_back(
          gradient ? Fitted(AsOneExpression(graph_, first, recorder_.Id(*gradient)), inputs, i) : kNoValue);
    }
    if (std::ranges::count(graph_.nodes | std::views::drop(first), &ops::kOnStage, &Node::op) > 0)
      Refuse("calls OnStage in its gradient, which always runs on the stage of its result");
    given.constants = RequireClosed("gradient", first, given.arguments, given.results);
    std::ranges::move(graph_.nodes | std::views::drop(first), std::back_inserter(given.nodes));
    graph_.nodes.resize(first);
    for (IndexRule& rule : graph_.index_rules | std::views::drop(rules)) {
      if (rule.verdicts != kNoValue) given.verdicts.push_back(std::exchange(rule.verdicts, kNoValue));
    }
    return given;
  }

  ValueId Fitted(ValueId gradient, const ValueIds& inputs, size_t index) {
    const TensorType input = graph_.type(inputs[index]);
    const TensorType type = graph_.type(gradient);
    if (IsFloat(input.dtype) && type.dtype == input.dtype && ops::BroadcastsTo(input.shape, type.shape))
      return ops::SumTo(graph_, gradient, input.shape);
    Refuse("gives the gradient ", ToString(type), " to its input ", index, ", which is ", ToString(input),
           "; it must have that float type, and a shape that the input broadcasts to");
    return kNoValue;
  }

  const CustomOp& op_;
  Recorder& recorder_;
  Graph& graph_;
  Origin origin_;
};

}  // namespace

Value Detach(const Operand& x) {
  Recorder& recorder = Recorder::At(x.value, x.caller);
  const ValueId id = recorder.Id(x.value);
  return recorder.Wrap(recorder.differentiates() ? recorder.graph().Add(ops::kDetach, {id}) : id);
}

Value CustomOp::operator()(const Values& inputs, Caller caller) const {
  return Call(*this, Recorder::At(inputs.empty() ? Value() : inputs[0], caller)).Run(inputs);
}

}  // namespace sluice

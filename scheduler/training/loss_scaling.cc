// Dynamic loss scaling, with the defaults of torch.amp.GradScaler. Its state is tensors, so no step waits
// for the host to decide.
#include <algorithm>
#include <limits>

#include "core/ops/build.h"
#include "scheduler/training/passes.h"

namespace sluice {
namespace {

using ops::Scalars;

constexpr double kFirstScale = 65536;
constexpr double kStepsToGrow = 2000;
// Halved without end, the scale would reach 0, and dividing by it would ruin the weights.
constexpr double kLeastScale = 0x1p-14;

Variable& ScaleVariable(Graph& graph, const Training& training) {
  const std::string name = training.state_prefix + "loss_scale";
  const auto known = std::ranges::find(graph.variables, name, &Variable::name);
  if (known != graph.variables.end()) return *known;
  graph.AddVariable(name, {DType::kF32, {}}, Variable::Kind::kOptimizer, Initializer::Constant(kFirstScale));
  return graph.variables.back();
}

}  // namespace

ValueId LossScale(Graph& graph, const Training& training) { return ScaleVariable(graph, training).value; }

void AdaptLossScale(Graph& graph, const Training& training, ValueId finite) {
  const ValueId scale = LossScale(graph, training);
  const ValueId good_steps = graph.AddVariable(training.state_prefix + "good_steps", {DType::kI64, {}},
                                               Variable::Kind::kOptimizer, Initializer::Constant(0));
  const ValueIds next = ops::MapMany(graph, {finite, scale, good_steps}, [](ExprBuilder&, const Scalars& x) {
    const Scalar run = Select(x[0], x[2] + 1, x[2].Like(0));
    const Scalar grows = run == kStepsToGrow;
    const Scalar doubled = Select(x[1] * 2 < std::numeric_limits<double>::infinity(), x[1] * 2, x[1]);
    const Scalar halved = Apply(ScalarOp::kMax, x[1] / 2, x[1].Like(kLeastScale));
    return Scalars{Select(x[0], Select(grows, doubled, x[1]), halved), Select(grows, run.Like(0), run)};
  });
  graph.variables.back().updated = next[1];
  ScaleVariable(graph, training).updated = next[0];

  for (Variable& variable : graph.variables) {
    if (variable.kind == Variable::Kind::kOptimizer || variable.updated == kNoValue) continue;
    graph.origin.scope = variable.name;
    variable.updated = ops::Map(graph, ScalarOp::kSelect, {finite, variable.updated, variable.value});
  }
}

}  // namespace sluice

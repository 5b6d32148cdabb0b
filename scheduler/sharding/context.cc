// Context parallelism. All but attention treats a sequence's tokens alike, so placement spreads their split
// from attention's operands to the rest. For attention itself, an all-to-all gives each rank whole sequences
// of some of the heads. So causal work is balanced, and masks and dropout need no change.
#include <algorithm>

#include "core/base/status.h"
#include "core/ops/attention.h"
#include "core/ops/build.h"
#include "core/ops/collectives.h"
#include "scheduler/sharding/passes.h"

namespace sluice {
namespace {

constexpr Placement kByTokens = Placement::Split(2);

// The fewest copies of each key head with which the ranks get equal shares, or else as many as can be used.
int64_t CopiesFor(int64_t heads, int64_t key_heads, int ranks) {
  const int64_t most = heads / key_heads;
  int64_t copies = 1;
  while (copies < most && (most % copies != 0 || key_heads * copies % ranks != 0)) ++copies;
  return copies;
}

ValueId WithCopiesOfHeads(Graph& graph, ValueId x, int64_t copies) {
  if (copies == 1) return x;
  const Shape s = graph.shape(x);
  x = ops::Reshape(graph, x, {s[0], s[1], 1, s[2], s[3]});
  x = ops::BroadcastTo(graph, x, {s[0], s[1], copies, s[2], s[3]});
  return ops::Reshape(graph, x, {s[0], s[1] * copies, s[2], s[3]});
}

void DivideAttention(Graph& graph, Node node, int ranks) {
  graph.origin = node.origin;
  const int64_t heads = graph.shape(node.inputs[0])[1];
  const int64_t key_heads = graph.shape(node.inputs[1])[1];
  const int64_t copies = CopiesFor(heads, key_heads, ranks);
  const Placement queries{.kind = Placement::Kind::kSplit, .dim = 1, .unit = heads / key_heads / copies};
  for (size_t i = 0; i < 3; ++i) {
    ValueId& operand = node.inputs[i];
    operand =
        WithCopiesOfHeads(graph, ops::Pin(graph, operand, {kContextAxis, kByTokens}), i == 0 ? 1 : copies);
    operand = ops::Pin(graph, operand, {kContextAxis, i == 0 ? queries : Placement::Split(1), kByTokens});
  }
  const ValueId result = node.outputs[0];
  const ValueId by_heads = node.outputs[0] = graph.NewValue(graph.type(result));
  graph.nodes.push_back(std::move(node));
  graph.nodes.push_back(
      {&ops::kPin, {by_heads}, {result}, ops::Pinning{kContextAxis, kByTokens, queries}, graph.origin});
}

}  // namespace

void DivideSequences(Graph& graph, const Strategy& strategy, const VariableHomes& homes) {
  if (strategy.context == 1) return;
  bool divided = false;
  for (Node& node : std::exchange(graph.nodes, {})) {
    const bool attends = node.op == &ops::kAttention && graph.type(node.inputs[1]).size() > 0;
    divided |= attends;
    if (attends)
      DivideAttention(graph, std::move(node), strategy.context * strategy.tensor);
    else
      graph.nodes.push_back(std::move(node));
  }
  if (divided || !homes.empty()) return;
  graph.origin = {};
  graph.Fail(WithCause(
      {Cause::Kind::kContext},
      Invalid("the job has ", strategy.context,
              " ranks for each sequence, but the model has no attention whose sequences they could divide; "
              "docs/onnx.md says which forms of it are recognised in an imported model")));
}

}  // namespace sluice

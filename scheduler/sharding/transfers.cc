#include <algorithm>
#include <map>

#include "core/ops/collectives.h"
#include "scheduler/rewrite/rewriter.h"
#include "scheduler/sharding/passes.h"

namespace sluice {
namespace {

// A node that writes a weight runs where that is kept, and the optimizer's state that it writes is kept
// there.
void JoinUpdatesToWeights(Graph& graph) {
  const std::vector<int> producers = graph.Producers();
  std::vector<bool> writes_weight(graph.nodes.size());
  const auto writer = [&](const Variable& variable) {
    return variable.updated == kNoValue ? -1 : producers[variable.updated];
  };
  for (const Variable& variable : graph.variables) {
    if (variable.stage == kEveryStage || writer(variable) < 0) continue;
    Origin& origin = graph.nodes[writer(variable)].origin;
    if (origin.stage == kEveryStage && origin.role == Role::kUpdate) origin.stage = variable.stage;
    writes_weight[writer(variable)] = variable.kind == Variable::Kind::kParameter;
  }
  for (Variable& variable : graph.variables) {
    if (variable.stage == kEveryStage && writer(variable) >= 0 && writes_weight[writer(variable)])
      variable.stage = graph.nodes[writer(variable)].origin.stage;
  }
}

class Transfers {
 public:
  Transfers(Graph& graph, int stages)
      : graph_(graph), stages_(stages), stage_of_(graph.Stages()), added_(graph) {}

  void Run() {
    std::vector<bool> demoted(graph_.value_count());
    for (Node& node : graph_.nodes) {
      if (node.origin.stage == kEveryStage) node.origin.stage = StageOfLargest(node.inputs);
      for (ValueId& input : node.inputs) {
        const bool was_demoted = demoted[input];
        const ValueId local = Bring(input, node.origin);
        // Stages fill their constants at different times, so none can wait for another's.
        if ((was_demoted || local != input) && node.origin.rate == Rate::kOnce) {
          node.origin.rate = Rate::kStep;
          for (const ValueId output : node.outputs) demoted[output] = true;
        }
        input = local;
      }
      for (const ValueId output : node.outputs) stage_of_[output] = node.origin.stage;
    }
    for (GraphOutput& output : graph_.outputs)
      output.value = Bring(output.value, {.scope = output.name, .role = Role::kUpdate});
    for (Variable& variable : graph_.variables) {
      if (variable.updated == kNoValue) continue;
      variable.updated =
          Bring(variable.updated, {.scope = variable.name, .role = Role::kUpdate, .stage = variable.stage});
    }
    added_.Insert();
  }

 private:
  // Of those on a stage. Among equals the last, so that a running total moves to its terms.
  int StageOfLargest(const ValueIds& values) const {
    int stage = kEveryStage;
    int64_t most = 0;
    for (const ValueId value : values) {
      const int64_t bytes = graph_.info(value).type.bytes();
      if (stage_of_[value] == kEveryStage || bytes < most) continue;
      stage = stage_of_[value];
      most = bytes;
    }
    return stage;
  }

  ValueId Bring(ValueId value, const Origin& reader) {
    const int from = stage_of_[value];
    if (stages_ == 1 || from == kEveryStage || from == reader.stage) return value;
    std::vector<Node>& nodes = added_.After(value);
    auto node = std::ranges::find(nodes, reader.stage, [](const Node& each) { return each.origin.stage; });
    if (node == nodes.end()) {
      const Origin origin{
          .scope = reader.scope, .location = reader.location, .role = reader.role, .stage = reader.stage};
      node = nodes.insert(node, {&ops::kTransfer,
                                 {value},
                                 {graph_.NewValue(graph_.type(value))},
                                 ops::TransferAttrs{from},
                                 origin});
    }
    node->origin.role = std::min(node->origin.role, reader.role);
    return node->outputs[0];
  }

  Graph& graph_;
  int stages_;
  std::vector<int> stage_of_;
  Followers added_;
};

}  // namespace

void InsertTransfers(Graph& graph, int stages) {
  JoinUpdatesToWeights(graph);
  Transfers(graph, stages).Run();
}

}  // namespace sluice

#include <algorithm>
#include <ranges>

#include "scheduler/training/passes.h"

namespace sluice {

void MarkUpdates(Graph& graph) {
  std::vector<bool> awaited(graph.value_count());
  for (const GraphOutput& output : graph.outputs) awaited[output.value] = true;
  for (Node& node : std::views::reverse(graph.nodes)) {
    Role& role = node.origin.role;
    if (role == Role::kForward &&
        std::ranges::none_of(node.outputs, [&](ValueId output) { return awaited[output]; })) {
      role = Role::kUpdate;
    }
    if (role == Role::kUpdate) continue;
    for (const ValueId input : node.inputs) awaited[input] = true;
  }
}

}  // namespace sluice

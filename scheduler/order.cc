#include <queue>
#include <tuple>

#include "scheduler/passes.h"
#include "scheduler/storage.h"

namespace sluice {

void Order(Graph& graph) {
  std::vector<std::vector<int>> dependencies = Dependencies(graph);
  std::vector<Node> nodes = std::exchange(graph.nodes, {});
  // Collectives keep their order, which all ranks share.
  int last_collective[] = {-1, -1};  // For each Rate.
  for (int index = 0; index < std::ssize(nodes); ++index) {
    if (nodes[index].op->kind != OpKind::kCollective) continue;
    const int before = std::exchange(last_collective[static_cast<size_t>(nodes[index].origin.rate)], index);
    if (before >= 0) dependencies[index].push_back(before);
  }
  std::vector<size_t> waiting_for(nodes.size());
  std::vector<std::vector<int>> dependents(nodes.size());

  // Among nodes of one urgency, the order in which they were written.
  using Priority = std::tuple<bool, bool, int>;
  std::priority_queue<Priority, std::vector<Priority>, std::greater<>> ready;
  const auto make_ready = [&](int index) {
    const Origin& origin = nodes[index].origin;
    ready.emplace(origin.rate != Rate::kOnce, origin.role != Role::kUpdate, index);
  };
  for (int index = 0; index < std::ssize(nodes); ++index) {
    waiting_for[index] = dependencies[index].size();
    for (const int before : dependencies[index]) dependents[before].push_back(index);
    if (waiting_for[index] == 0) make_ready(index);
  }
  while (!ready.empty()) {
    const int index = std::get<2>(ready.top());
    ready.pop();
    graph.nodes.push_back(std::move(nodes[index]));
    for (const int dependent : dependents[index]) {
      if (--waiting_for[dependent] == 0) make_ready(dependent);
    }
  }
}

}  // namespace sluice

#include <algorithm>
#include <queue>
#include <tuple>

#include "core/ops/collectives.h"
#include "scheduler/lowering/passes.h"
#include "scheduler/lowering/storage.h"

namespace sluice {
namespace {

// The next layer waits for these.
bool IsWithinLayer(const Node& collective) {
  const size_t axis = collective.attrs.As<ops::RankGroup>().mesh_axis;
  return collective.origin.role == Role::kBackward && (axis == kTensorAxis || axis == kContextAxis);
}

class Orderer {
 public:
  explicit Orderer(Graph& graph)
      : graph_(graph),
        dependencies_(Dependencies(graph)),
        nodes_(std::exchange(graph.nodes, {})),
        on_demand_(nodes_.size()),
        done_(nodes_.size()),
        waiting_for_(nodes_.size()),
        dependents_(nodes_.size()) {
    // Collectives keep their order, which all ranks share.
    int last_collective[] = {-1, -1};  // For each Rate.
    for (int index = 0; index < std::ssize(nodes_); ++index) {
      const Origin& origin = nodes_[index].origin;
      std::vector<int>& before = dependencies_[index];
      if (nodes_[index].op->kind == OpKind::kCollective) {
        if (const int last = std::exchange(last_collective[static_cast<size_t>(origin.rate)], index);
            last >= 0)
          before.push_back(last);
      } else if (origin.role == Role::kUpdate && origin.rate == Rate::kStep) {
        on_demand_[index] = std::ranges::all_of(before, [&](int other) { return on_demand_[other]; });
      }
    }
  }

  void Run() {
    for (int index = 0; index < std::ssize(nodes_); ++index) {
      for (const int before : dependencies_[index]) {
        if (on_demand_[before]) continue;
        ++waiting_for_[index];
        dependents_[before].push_back(index);
      }
      if (waiting_for_[index] == 0 && !on_demand_[index]) MakeReady(index);
    }
    while (!ready_.empty()) {
      const int index = std::get<2>(ready_.top());
      ready_.pop();
      Append(index);
      if (nodes_[index].op->kind == OpKind::kCollective && IsWithinLayer(graph_.nodes.back())) Hide(index);
      for (const int dependent : dependents_[index]) {
        if (--waiting_for_[dependent] == 0) MakeReady(dependent);
      }
    }
    for (int index = 0; index < std::ssize(nodes_); ++index) Append(index);
  }

 private:
  // Among nodes of one urgency, the order in which they were written.
  void MakeReady(int index) {
    const Origin& origin = nodes_[index].origin;
    ready_.emplace(origin.rate != Rate::kOnce, origin.role != Role::kUpdate, index);
  }

  void Append(int index) {
    if (done_[index]) return;
    done_[index] = true;
    for (const int before : dependencies_[index]) Append(before);
    graph_.nodes.push_back(std::move(nodes_[index]));
  }

  // The products before the next collective that do not need this one, such as weights' gradients, run beside
  // it.
  void Hide(int collective) {
    for (int index = collective + 1;
         index < std::ssize(nodes_) && nodes_[index].op->kind != OpKind::kCollective; ++index) {
      if (nodes_[index].op->flops != nullptr && HasOperands(index, collective)) Append(index);
    }
  }

  bool HasOperands(int index, int collective) const {
    return std::ranges::all_of(dependencies_[index], [&](int before) {
      return done_[before] ? before != collective
                           : nodes_[before].op->kind == OpKind::kView && HasOperands(before, collective);
    });
  }

  using Priority = std::tuple<bool, bool, int>;

  Graph& graph_;
  std::vector<std::vector<int>> dependencies_;
  std::vector<Node> nodes_;
  // The parts of an update that could run at any time, such as taking a shard of a weight. Early, they free
  // nothing.
  std::vector<bool> on_demand_;
  std::vector<bool> done_;
  std::vector<size_t> waiting_for_;
  std::vector<std::vector<int>> dependents_;
  std::priority_queue<Priority, std::vector<Priority>, std::greater<>> ready_;
};

}  // namespace

void Order(Graph& graph) { Orderer(graph).Run(); }

}  // namespace sluice

// Like the buckets, these choices follow from the sequence of collectives alone, which ranks of a stage
// share.
#include <algorithm>

#include "core/ops/collectives.h"
#include "scheduler/lowering/passes.h"

namespace sluice {
namespace {

// Two groups are in memory at a time, and a micro-batch gathers most weights twice.
constexpr int64_t kGatherGroupsWanted = 24;
constexpr int64_t kMaxGroupBytes = int64_t{64} << 20;

bool GathersWeight(const Node& node) {
  return node.op == &ops::kAllGather && node.origin.transient &&
         node.attrs.As<ops::RankGroup>().mesh_axis == kDataAxis;
}

struct Group {
  std::vector<int> gathers;
  int64_t bytes = 0;
  int64_t largest = 0;
  int after = -1;  // The last collective that it needs.
};

// A few small weights, such as biases, may go with one of any size.
bool HasRoom(const Group& group, int64_t bytes, int64_t capacity) {
  const int64_t total = group.bytes + bytes;
  return total <= capacity || total - std::max(group.largest, bytes) <= capacity / 8;
}

std::vector<Group> FormGroups(const Graph& graph) {
  int64_t first_micro_batch = 0;
  for (const Node& node : graph.nodes)
    first_micro_batch +=
        GathersWeight(node) && node.origin.micro_batch == 0 ? node.attrs.As<ops::CollectiveAttrs>().bytes : 0;
  const int64_t capacity = std::min(first_micro_batch / kGatherGroupsWanted, kMaxGroupBytes);

  std::vector<Group> groups;
  std::vector<int> needs(graph.value_count(), -1);
  for (int index = 0; index < std::ssize(graph.nodes); ++index) {
    const Node& node = graph.nodes[index];
    int after = -1;
    for (const ValueId input : node.inputs) after = std::max(after, needs[input]);
    for (const ValueId output : node.outputs)
      needs[output] = node.op->kind == OpKind::kCollective ? index : after;
    if (!GathersWeight(node)) continue;
    const int64_t bytes = node.attrs.As<ops::CollectiveAttrs>().bytes;
    if (groups.empty() || after >= groups.back().gathers[0] || !HasRoom(groups.back(), bytes, capacity))
      groups.emplace_back();
    groups.back().gathers.push_back(index);
    groups.back().bytes += bytes;
    groups.back().largest = std::max(groups.back().largest, bytes);
    groups.back().after = std::max(groups.back().after, after);
  }
  return groups;
}

class Prefetcher {
 public:
  explicit Prefetcher(Graph& graph)
      : graph_(graph),
        producers_(graph.Producers()),
        nodes_(std::exchange(graph.nodes, {})),
        done_(nodes_.size()) {}

  // Each group starts where the one before it is first needed.
  void Run(const std::vector<Group>& groups) {
    size_t next = 0;
    for (int index = 0; index < std::ssize(nodes_); ++index) {
      while (next < groups.size() && index >= groups[next == 0 ? 0 : next - 1].gathers[0] &&
             index > groups[next].after)
        Start(groups[next++]);
      Append(index);
    }
  }

 private:
  // With the casts and copies that it reads.
  void Append(int index) {
    if (done_[index]) return;
    AppendInputs(index);
    done_[index] = true;
    graph_.nodes.push_back(std::move(nodes_[index]));
  }

  void AppendInputs(int index) {
    for (const ValueId input : nodes_[index].inputs) {
      if (producers_[input] >= 0) Append(producers_[input]);
    }
  }

  void Start(const Group& group) {
    for (const int index : group.gathers) AppendInputs(index);
    Node& merged = graph_.nodes.emplace_back(std::move(nodes_[group.gathers[0]]));
    for (const int index : group.gathers) {
      if (index != group.gathers[0]) MergeCollectives(merged, nodes_[index]);
      done_[index] = true;
    }
  }

  Graph& graph_;
  std::vector<int> producers_;
  std::vector<Node> nodes_;
  std::vector<bool> done_;
};

}  // namespace

void Prefetch(Graph& graph) {
  if (const std::vector<Group> groups = FormGroups(graph); !groups.empty()) Prefetcher(graph).Run(groups);
}

}  // namespace sluice

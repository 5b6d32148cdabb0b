// Every choice of what goes into a bucket, and of when it is sent, follows from the sequence of
// collectives alone, which is the same on all ranks of a stage.
#include <algorithm>
#include <limits>
#include <map>

#include "core/ops/collectives.h"
#include "scheduler/lowering/passes.h"
#include "scheduler/lowering/storage.h"

namespace sluice {
namespace {

// A step's gradients go in a few buckets, so that all but the last overlap the backward pass; but small
// ones would cost only latency, and huge ones would leave a long tail.
constexpr int64_t kBucketsWanted = 4;
// Sharded gradients are there to save memory, and up to three buckets of them are whole at a time.
constexpr int64_t kShardedBucketsWanted = 16;
constexpr int64_t kMinBucketBytes = int64_t{64} << 10;
constexpr int64_t kMaxBucketBytes = int64_t{25} << 20;

// Of a node that is held back, and so holds back its readers.
constexpr int kUnknownRound = std::numeric_limits<int>::max();

// Other stages count on the order of the exchanges.
bool CanWait(const Node& node) {
  return node.origin.role == Role::kUpdate && node.origin.rate == Rate::kStep && node.op != &ops::kExchange;
}
bool IsCollectiveNode(const Node& node) { return node.op->kind == OpKind::kCollective; }

class Bucketer {
 public:
  explicit Bucketer(Graph& graph)
      : graph_(graph),
        dependencies_(Dependencies(graph)),
        nodes_(std::exchange(graph.nodes, {})),
        round_of_(nodes_.size(), -1) {
    // By micro-batch, since each may send its gradients.
    std::map<int, int64_t> totals{{0, 0}};
    for (const Node& node : nodes_) {
      if (!CanWait(node) || (node.op != &ops::kAllReduce && node.op != &ops::kReduceScatter)) continue;
      totals[node.origin.micro_batch] +=
          node.attrs.As<ops::CollectiveAttrs>().bytes /
          (node.op == &ops::kAllReduce ? kBucketsWanted : kShardedBucketsWanted);
    }
    capacity_ = std::clamp(totals.rbegin()->second, kMinBucketBytes, kMaxBucketBytes);
  }

  void Run() {
    for (int index = 0; index < std::ssize(nodes_); ++index) {
      while (!CanWait(nodes_[index]) && RoundNeededBy(index) >= released_) EndRound();
      Visit(index);
      if (open_bytes_ >= capacity_) EndRound();
    }
    while (!open_.empty() || !held_.empty()) EndRound();
  }

 private:
  // The last round of buckets that the node waits for, or -1.
  int RoundNeededBy(int index) const {
    int round = -1;
    for (const int before : dependencies_[index]) round = std::max(round, round_of_[before]);
    return round;
  }

  void Visit(int index) {
    Node& node = nodes_[index];
    if (RoundNeededBy(index) >= released_) {
      round_of_[index] = kUnknownRound;
      held_.push_back(index);
    } else if (IsCollectiveNode(node) && CanWait(node)) {
      round_of_[index] = round_;
      Join(node);
    } else {
      round_of_[index] = -1;
      graph_.nodes.push_back(std::move(node));
    }
  }

  void Join(const Node& collective) {
    const auto dtype = [&](const Node& node) { return graph_.info(node.inputs[0]).type.dtype; };
    const auto bucket = std::ranges::find_if(open_, [&](const Node& open) {
      return open.op == collective.op &&
             open.attrs.As<ops::RankGroup>().mesh_axis == collective.attrs.As<ops::RankGroup>().mesh_axis &&
             dtype(open) == dtype(collective);
    });
    open_bytes_ += collective.attrs.As<ops::CollectiveAttrs>().bytes;
    if (bucket == open_.end())
      open_.push_back(collective);
    else
      MergeCollectives(*bucket, collective);
  }

  // Sends the open buckets, and runs the nodes that wait only for those before them.
  void EndRound() {
    std::ranges::move(std::exchange(open_, {}), std::back_inserter(graph_.nodes));
    open_bytes_ = 0;
    released_ = round_++;
    for (const int index : std::exchange(held_, {})) Visit(index);
  }

  Graph& graph_;
  std::vector<std::vector<int>> dependencies_;
  std::vector<Node> nodes_;
  int64_t capacity_ = 0;

  int round_ = 0;           // The one that is being filled.
  std::vector<Node> open_;  // Its buckets: one for each element type and group.
  int64_t open_bytes_ = 0;
  int released_ = 0;  // Nothing is held for the rounds before this.
  std::vector<int> round_of_;
  std::vector<int> held_;
};

}  // namespace

void MergeCollectives(Node& into, const Node& other) {
  into.inputs.insert(into.inputs.end(), other.inputs.begin(), other.inputs.end());
  into.outputs.insert(into.outputs.end(), other.outputs.begin(), other.outputs.end());
  into.origin = other.origin;
  ops::CollectiveAttrs& merged = into.attrs.As<ops::CollectiveAttrs>();
  const ops::CollectiveAttrs& added = other.attrs.As<ops::CollectiveAttrs>();
  merged.bytes += added.bytes;
  for (const auto list :
       {&ops::CollectiveAttrs::axes, &ops::CollectiveAttrs::blocks, &ops::CollectiveAttrs::units})
    std::ranges::copy(added.*list, std::back_inserter(merged.*list));
}

void Bucket(Graph& graph) { Bucketer(graph).Run(); }

}  // namespace sluice

// Every choice of what goes into a bucket, and of when it is sent, follows from the sequence of
// collectives alone, which is the same on all ranks.
#include <algorithm>

#include "scheduler/passes.h"
#include "scheduler/storage.h"

namespace sluice {
namespace {

// A step's gradients go in a few buckets, so that all but the last overlap the backward pass; but small
// ones would cost only latency, and huge ones would leave a long tail.
constexpr int64_t kBucketsWanted = 4;
constexpr int64_t kMinBucketBytes = int64_t{64} << 10;
constexpr int64_t kMaxBucketBytes = int64_t{25} << 20;

bool CanWait(const Node& node) {
  return node.origin.role == Role::kUpdate && node.origin.rate == Rate::kStep;
}
bool IsCollective(const Node& node) { return node.op->kind == OpKind::kCollective; }

class Bucketer {
 public:
  explicit Bucketer(Graph& graph)
      : graph_(graph),
        dependencies_(Dependencies(graph)),
        nodes_(std::exchange(graph.nodes, {})),
        round_of_(nodes_.size(), -1) {
    int64_t total = 0;
    for (const Node& node : nodes_) total += IsCollective(node) && CanWait(node) ? BytesOf(node) : 0;
    capacity_ = std::clamp(total / kBucketsWanted, kMinBucketBytes, kMaxBucketBytes);
  }

  void Run() {
    for (int index = 0; index < std::ssize(nodes_); ++index) Visit(index);
    Flush();
  }

 private:
  int64_t BytesOf(const Node& collective) const { return graph_.info(collective.inputs[0]).type.bytes(); }

  // The last round of buckets that the node waits for, or -1.
  int RoundNeededBy(int index) const {
    int round = -1;
    for (const int before : dependencies_[index]) {
      // Bucketing chooses the collectives' order anew, so only data counts between them.
      if (IsCollective(nodes_[index]) && IsCollective(nodes_[before])) continue;
      round = std::max(round, round_of_[before]);
    }
    return round;
  }

  void Visit(int index) {
    const Node& node = nodes_[index];
    const int round = RoundNeededBy(index);
    if (round >= released_ && CanWait(node) && !IsCollective(node)) {
      round_of_[index] = round;
      held_.push_back(index);
      return;
    }
    if (round >= released_) Flush();
    if (!IsCollective(node) || !CanWait(node)) {
      graph_.nodes.push_back(node);
      return;
    }
    round_of_[index] = round_;
    Join(node);
    if (open_bytes_ < capacity_) return;
    Send();
    Release(round_ - 1);
  }

  void Join(const Node& collective) {
    const auto dtype = [&](const Node& node) { return graph_.info(node.inputs[0]).type.dtype; };
    const auto bucket = std::ranges::find_if(open_, [&](const Node& open) {
      return open.op == collective.op && open.attrs == collective.attrs && dtype(open) == dtype(collective);
    });
    open_bytes_ += BytesOf(collective);
    if (bucket == open_.end()) {
      open_.push_back(collective);
      return;
    }
    bucket->inputs.push_back(collective.inputs[0]);
    bucket->outputs.push_back(collective.outputs[0]);
    bucket->origin = collective.origin;
  }

  void Send() {
    std::ranges::move(std::exchange(open_, {}), std::back_inserter(graph_.nodes));
    open_bytes_ = 0;
    ++round_;
  }

  // Runs the nodes that wait only for the rounds before `end`.
  void Release(int end) {
    released_ = std::max(released_, end);
    for (const int index : std::exchange(held_, {})) {
      if (round_of_[index] < end)
        graph_.nodes.push_back(nodes_[index]);
      else
        held_.push_back(index);
    }
  }

  void Flush() {
    Send();
    Release(round_ - 1);
    Release(round_);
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

void Bucket(Graph& graph) { Bucketer(graph).Run(); }

}  // namespace sluice

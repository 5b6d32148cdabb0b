// Elementwise nodes with one expression, over different weights, become one instruction. Updates, and what
// only they wait for, are held back until there are many. Nodes that read only weights, such as their casts,
// are brought forward. Collectives keep their order.
#include <algorithm>
#include <map>
#include <optional>
#include <ranges>
#include <tuple>

#include "absl/strings/str_cat.h"
#include "core/ops/collectives.h"
#include "core/ops/ops.h"
#include "scheduler/lowering/passes.h"
#include "scheduler/lowering/storage.h"
#include "scheduler/rewrite/rewriter.h"

namespace sluice {
namespace {

// Moving a node keeps memory alive for longer. Like buckets, groups hold about a quarter of the weights'
// size.
constexpr int64_t kGroupsWanted = 4;
constexpr int64_t kMinHeldBytes = int64_t{64} << 10;
constexpr int64_t kMaxHeldBytes = int64_t{25} << 20;

bool CanBeMember(const Graph& graph, const Node& node) {
  if (node.op != &ops::kElementwise || node.inputs.empty() || node.origin.rate != Rate::kStep) return false;
  const TensorType& output = graph.info(node.outputs[0]).type;
  const auto is_whole = [&](ValueId input) {
    const TensorType& type = graph.info(input).type;
    return type.shape == output.shape && type.SameOrderAs(output.layout);
  };
  if (output.size() == 1) return is_whole(node.inputs[0]);
  return std::ranges::any_of(node.inputs, is_whole) && std::ranges::all_of(node.inputs, [&](ValueId input) {
           return is_whole(input) || graph.info(input).type.size() == 1;
         });
}

Node GroupOfOne(Node node, bool summed) {
  node.op = &ops::kElementwiseGroup;
  node.attrs = ops::GroupAttrs{node.attrs.As<Expr>(), 1, summed};
  return node;
}

// Such as the sum of a gradient's squares, which are then never stored.
void AbsorbSums(Graph& graph) {
  Rewriter rewriter(graph);
  for (int index = 0; index < std::ssize(graph.nodes); ++index) {
    const Node& sum = rewriter.node(index);
    if (sum.op != &ops::kReduceSum || sum.origin.role != Role::kUpdate) continue;
    const TensorType& total = graph.info(sum.outputs[0]).type;
    const int source = rewriter.producer(sum.inputs[0]);
    if (total.size() != 1 || total.dtype != DType::kF32 || source < 0 ||
        rewriter.SoleReader(sum.inputs[0]) != index) {
      continue;
    }
    const Node& terms = rewriter.node(source);
    if (terms.outputs.size() != 1 || !CanBeMember(graph, terms)) continue;
    // In the place of the terms, since a variable that they read may be overwritten before the sum.
    Node summed = GroupOfOne(terms, /*summed=*/true);
    summed.outputs = sum.outputs;
    rewriter.Erase(index);
    rewriter.Replace(source, std::move(summed));
  }
  rewriter.Finish();
}

// Nodes of one kind can share a kernel.
struct Kind {
  Expr expr;
  bool summed = false;
  std::vector<std::pair<DType, bool>> inputs;  // With whether each has one element.

  bool operator==(const Kind&) const = default;
};

class Grouper {
 public:
  explicit Grouper(Graph& graph) : graph_(graph), storage_(graph), producers_(graph.Producers()) {
    int64_t weight_bytes = 0;
    for (const Variable& variable : graph.variables) {
      if (variable.kind == Variable::Kind::kParameter)
        weight_bytes += graph.info(variable.value).type.bytes();
    }
    capacity_ = std::clamp(weight_bytes / kGroupsWanted, kMinHeldBytes, kMaxHeldBytes);
    std::vector<std::vector<int>> dependencies = Dependencies(graph);
    for (size_t index = 0; index < graph.nodes.size(); ++index)
      entries_.push_back({std::move(graph.nodes[index]), std::move(dependencies[index])});
    graph.nodes.clear();
    Classify();
  }

  void Run() {
    for (int index = 0; index < std::ssize(entries_); ++index) {
      const Entry& entry = entries_[index];
      if (entry.done || entry.node.op->kind == OpKind::kView) continue;
      if (entry.can_wait) {
        Hold(index);
        continue;
      }
      // Of the nodes with the update's role only collectives, such as buckets, cannot wait. Groups end there.
      if (!IsReady(index) || due_ || entry.node.origin.role == Role::kUpdate) Release();
      Append(entry.peers == nullptr ? std::vector{index} : FirstOf(*entry.peers));
    }
    Release();
    // The views that no kernel reads.
    for (int index = 0; index < std::ssize(entries_); ++index) {
      if (!entries_[index].done) Append({index});
    }
  }

 private:
  struct Entry {
    Node node;
    std::vector<int> before;  // With what each view waits for in its place.
    int kind = -1;            // An index into kinds_, if it can be a member.
    bool can_wait = false;
    int awaits = -1;  // The last collective that it waits for, directly or through others that can wait.
    const std::vector<int>* peers = nullptr;  // If it reads only weights: all like it that read them there.
    bool done = false;
  };

  void Classify() {
    for (Entry& entry : std::views::reverse(entries_)) entry.can_wait = CanWait(entry.node);
    for (int index = 0; index < std::ssize(entries_); ++index) {
      Entry& entry = entries_[index];
      for (int& other : entry.before) {
        if (entries_[other].node.op->kind == OpKind::kView)
          other = storage_.writer(entries_[other].node.outputs[0]);
      }
      std::erase(entry.before, -1);
      if (entry.node.op->kind == OpKind::kCollective) entry.awaits = index;
      for (const int other : entry.before) {
        if (entry.can_wait) entry.awaits = std::max(entry.awaits, entries_[other].awaits);
      }
      entry.kind = KindOf(entry.node);
      if (entry.kind < 0 || entry.can_wait || !ReadsOnlyWeights(entry)) continue;
      const Origin& origin = entry.node.origin;
      std::vector<int>& peers =
          peers_[{entry.kind, storage_.writer(entry.node.inputs[0]), origin.role, origin.micro_batch}];
      peers.push_back(index);
      entry.peers = &peers;
    }
  }

  // Its readers have been classified.
  bool CanWait(const Node& node) const {
    if (node.op->kind != OpKind::kKernel || node.origin.rate != Rate::kStep) return false;
    if (node.origin.role == Role::kUpdate) return true;
    const auto is_patient = [&](int reader) {
      return reader != Graph::kResult &&
             (entries_[reader].can_wait || entries_[reader].node.origin.role == Role::kUpdate);
    };
    return CanBeMember(graph_, node) && std::ranges::all_of(node.outputs, [&](ValueId output) {
             return std::ranges::all_of(storage_.readers(output), is_patient);
           });
  }

  // As they are stored, or as one collective gathered them: so its peers are ready whenever it is.
  bool ReadsOnlyWeights(const Entry& entry) const {
    const int writer = storage_.writer(entry.node.inputs[0]);
    const auto is_weight = [&](ValueId input) {
      if (storage_.writer(input) != writer) return false;
      if (writer >= 0) return entries_[writer].node.op == &ops::kAllGather;
      return std::ranges::count(graph_.variables, storage_.root(input), &Variable::value) > 0;
    };
    return std::ranges::all_of(entry.node.inputs, is_weight) &&
           std::ranges::all_of(entry.before, [&](int other) { return other == writer; });
  }

  int KindOf(const Node& node) {
    const bool summed = node.op == &ops::kElementwiseGroup;
    if (!summed && !CanBeMember(graph_, node)) return -1;
    Kind kind{node.attrs.As<Expr>(), summed};
    for (const ValueId input : node.inputs) {
      const TensorType& type = graph_.info(input).type;
      kind.inputs.emplace_back(type.dtype, type.size() == 1);
    }
    const auto number = static_cast<int>(std::ranges::find(kinds_, kind) - kinds_.begin());
    if (number == std::ssize(kinds_)) kinds_.push_back(std::move(kind));
    return number;
  }

  bool IsReady(int index) const {
    return std::ranges::all_of(entries_[index].before, [&](int other) { return entries_[other].done; });
  }

  std::vector<int> FirstOf(const std::vector<int>& peers) const {
    std::vector<int> members;
    int64_t bytes = 0;
    for (const int index : peers) {
      if (entries_[index].done) continue;
      for (const ValueId output : entries_[index].node.outputs) bytes += graph_.info(output).type.bytes();
      if (!members.empty() && bytes > capacity_) break;
      members.push_back(index);
    }
    return members;
  }

  void Hold(int index) {
    const Entry& entry = entries_[index];
    held_[std::max(entry.awaits, held_.empty() ? -1 : held_.rbegin()->first)].push_back(index);
    for (const ValueId input : entry.node.inputs) {
      const int writer = storage_.writer(input);
      if (writer >= 0 && entries_[writer].done) held_bytes_ += graph_.info(input).type.bytes();
    }
    // The buckets have already chosen the time for what follows a collective.
    due_ |= held_bytes_ >= capacity_ || entry.awaits >= 0;
  }

  // Collective by collective, so that one's updates run while the next is under way.
  void Release() {
    for (auto& [collective, nodes] : std::exchange(held_, {})) {
      while (!nodes.empty()) {
        for (const int index : nodes) {
          if (entries_[index].kind < 0 && IsReady(index)) Append({index});
        }
        if (const std::vector<int> members = NextGroup(nodes); !members.empty()) Append(members);
        std::erase_if(nodes, [&](int index) { return entries_[index].done; });
      }
    }
    held_bytes_ = 0;
    due_ = false;
  }

  // Those that are ready of one kind: if possible, of a kind that is all ready.
  std::vector<int> NextGroup(const std::vector<int>& nodes) const {
    std::vector<bool> incomplete(kinds_.size());
    std::vector<int> ready;
    for (const int index : nodes) {
      if (entries_[index].kind < 0) continue;
      if (IsReady(index)) {
        ready.push_back(index);
      } else {
        incomplete[entries_[index].kind] = true;
      }
    }
    if (ready.empty()) return {};
    const int first =
        std::ranges::min(ready, {}, [&](int index) -> bool { return incomplete[entries_[index].kind]; });
    std::erase_if(ready, [&](int index) { return entries_[index].kind != entries_[first].kind; });
    return ready;
  }

  // As one node, after the views that they read.
  void Append(const std::vector<int>& members) {
    for (const int index : members) {
      entries_[index].done = true;
      for (const ValueId input : entries_[index].node.inputs) {
        if (const int view = producers_[input]; view >= 0 && !entries_[view].done) Append({view});
      }
    }
    Node node = entries_[members[0]].node;
    if (members.size() > 1) {
      node = GroupOfOne(node, kinds_[entries_[members[0]].kind].summed);
      node.attrs.As<ops::GroupAttrs>().members = std::ssize(members);
      absl::StrAppend(&node.origin.scope, " and ", members.size() - 1, " more");
    }
    for (const int index : members | std::views::drop(1)) {
      const Node& member = entries_[index].node;
      node.inputs.insert(node.inputs.end(), member.inputs.begin(), member.inputs.end());
      node.outputs.insert(node.outputs.end(), member.outputs.begin(), member.outputs.end());
    }
    graph_.nodes.push_back(std::move(node));
  }

  Graph& graph_;
  Storage storage_;
  std::vector<int> producers_;
  int64_t capacity_ = 0;
  std::vector<Entry> entries_;
  std::vector<Kind> kinds_;
  std::map<std::tuple<int, int, Role, int>, std::vector<int>> peers_;

  std::map<int, std::vector<int>> held_;  // By the last collective that they, or any before them, wait for.
  int64_t held_bytes_ = 0;
  bool due_ = false;
};

}  // namespace

void GroupElementwise(Graph& graph, const Target& target) {
  if (!target.properties().elementwise_groups) return;
  AbsorbSums(graph);
  Grouper(graph).Run();
}

}  // namespace sluice

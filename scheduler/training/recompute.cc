// The backward pass gets its own copy of the forward nodes whose results are not worth keeping.
#include <algorithm>
#include <cmath>

#include "core/ops/collectives.h"
#include "scheduler/rewrite/layers.h"
#include "scheduler/rewrite/lineage.h"
#include "scheduler/rewrite/passes.h"
#include "scheduler/training/passes.h"

namespace sluice {
namespace {

// A result this many times smaller than the activation that it comes from is kept.
constexpr int64_t kSummaryRatio = 32;

// Where layers begin. One that makes most of the bytes, as when a model applies its weights many times, may
// also be cut wherever it is narrowest.
std::vector<int> PossibleCuts(const Trunk& trunk, const std::vector<double>& made_before) {
  std::vector<int> cuts;
  for (size_t layer = 0; layer < trunk.layers.size(); ++layer) {
    const int begin = cuts.emplace_back(trunk.layers[layer].begin);
    const int end = layer + 1 < trunk.layers.size() ? trunk.layers[layer + 1].begin
                                                    : static_cast<int>(trunk.nodes.size());
    if (2 * (made_before[end] - made_before[begin]) <= made_before.back()) continue;
    const auto crossing = trunk.crossing_bytes.begin();
    const int quarter = (end - begin) / 4;
    const int64_t narrowest = *std::min_element(crossing + begin + quarter, crossing + end - quarter);
    for (int position = begin + 1; position < end; ++position) {
      if (crossing[position] == narrowest) cuts.push_back(position);
    }
  }
  return cuts;
}

// For each node, its segment: a few layers, of which only the inputs are kept. With s bytes made in all, and
// b kept for each segment, the memory is least for segments of sqrt(s b).
std::vector<int> Segments(const Graph& graph) {
  const Trunk trunk = FindTrunk(graph);
  std::vector<double> made_before{0};
  for (const int index : trunk.nodes) {
    const Node& node = graph.nodes[index];
    const int64_t bytes = node.op->kind == OpKind::kKernel ? graph.info(node.outputs[0]).type.bytes() : 0;
    made_before.push_back(made_before.back() + static_cast<double>(bytes));
  }
  const std::vector<int> cuts = PossibleCuts(trunk, made_before);
  double kept = 0;
  for (const int cut : cuts)
    kept += static_cast<double>(trunk.crossing_bytes[cut]) / static_cast<double>(cuts.size());
  const double budget = std::sqrt(made_before.back() * kept);

  std::vector<int> segments(graph.nodes.size());
  int begin = 0;
  for (size_t cut = 1; cut < cuts.size(); ++cut) {
    const size_t end = cut + 1 < cuts.size() ? cuts[cut + 1] : trunk.nodes.size();
    if (made_before[end] - made_before[begin] <= budget) continue;
    begin = cuts[cut];
    segments[trunk.nodes[begin - 1] + 1] = 1;
  }
  for (size_t index = 1; index < segments.size(); ++index) segments[index] += segments[index - 1];
  return segments;
}

// For each value, whether the backward pass makes it again.
void MarkActivations(const Graph& graph, std::vector<bool>& dropped) {
  const std::vector<int> segments = Segments(graph);
  const std::vector<Lineage> lineage = LineageOf(graph);
  const std::vector<int> producers = graph.Producers();
  for (size_t index = 0; index < graph.nodes.size(); ++index) {
    const Node& node = graph.nodes[index];
    if (node.origin.role != Role::kForward) continue;
    int64_t read_bytes = 0;
    for (const ValueId input : node.inputs) {
      if (!lineage[input].trunk()) continue;
      read_bytes = std::max(read_bytes, graph.info(input).type.bytes());
      if (segments[producers[input]] != segments[index]) dropped[input] = false;
    }
    // The last segment's backward pass follows at once.
    if (segments[index] == segments.back() || node.origin.rate == Rate::kOnce || node.op == &ops::kTransfer)
      continue;
    for (const ValueId output : node.outputs) {
      if (!lineage[output].weights_alone())
        dropped[output] = graph.info(output).type.bytes() * kSummaryRatio > read_bytes;
    }
  }
}

class Recomputer {
 public:
  Recomputer(Graph& graph, std::vector<bool> dropped)
      : graph_(graph),
        dropped_(std::move(dropped)),
        producers_(graph.Producers()),
        nodes_(std::exchange(graph.nodes, {})),
        copies_(graph.value_count(), kNoValue) {}

  void Run() {
    for (const Node& node : nodes_) {
      if (node.origin.role == Role::kBackward && node.op != &ops::kTransfer) {
        Remake(node.inputs);
        Append(node);
      } else {
        graph_.nodes.push_back(node);
      }
    }
  }

 private:
  // In their first order.
  void Remake(ValueIds wanted) {
    std::vector<int> needed;
    while (!wanted.empty()) {
      const ValueId value = wanted.back();
      wanted.pop_back();
      if (!dropped_[value] || copies_[value] != kNoValue) continue;
      const Node& node = nodes_[needed.emplace_back(producers_[value])];
      for (const ValueId output : node.outputs) copies_[output] = graph_.NewValue(graph_.type(output));
      wanted.insert(wanted.end(), node.inputs.begin(), node.inputs.end());
    }
    std::ranges::sort(needed);
    for (const int index : needed) {
      Node copy = nodes_[index];
      copy.origin.recomputed = copy.origin.role == Role::kForward;
      copy.origin.role = Role::kBackward;
      for (ValueId& output : copy.outputs) output = copies_[output];
      Append(std::move(copy));
    }
  }

  void Append(Node node) {
    for (ValueId& input : node.inputs) {
      if (dropped_[input]) input = copies_[input];
    }
    graph_.nodes.push_back(std::move(node));
  }

  Graph& graph_;
  std::vector<bool> dropped_;
  std::vector<int> producers_;
  std::vector<Node> nodes_;
  ValueIds copies_;
};

}  // namespace

void Recompute(Graph& graph, bool activations) {
  std::vector<bool> dropped(graph.value_count());
  if (activations) MarkActivations(graph, dropped);
  for (const Node& node : graph.nodes) {
    if (!node.origin.transient) continue;
    for (const ValueId output : node.outputs) dropped[output] = true;
  }
  if (std::ranges::count(dropped, true) == 0) return;
  Recomputer(graph, std::move(dropped)).Run();
  RemoveDeadCode(graph);
}

}  // namespace sluice

// Each run gets a tick of one clock for all stages. Of P stages, number s has the forward pass of micro-batch
// m at tick s + 2m and its backward pass at 2P - 1 - s + 2m, and transfers come between ticks. A run that
// needs something later than that is put off, so any graph can be scheduled. Ticks only order: nothing waits
// for one.
//
// With several chunks on each, a stage takes P micro-batches through one chunk and then through the next, as
// in Megatron. The last stage then meets the first, which would hold both up unless all go forward together
// and backward together. So a pass takes two ticks to reach the next stage, and its transfer runs beside the
// tick between.
#include "scheduler/sharding/schedule.h"

#include <algorithm>
#include <tuple>

#include "core/ops/collectives.h"

namespace sluice {
namespace {

Placement OverMicroBatches(const Graph& graph, ValueId value) {
  return graph.info(value).sharding[kMicroAxis];
}

class Clock {
 public:
  Clock(const Graph& graph, const Mesh& mesh)
      : graph_(graph),
        stages_(mesh.size(kStageAxis)),
        chunks_(mesh.interleave()),
        micro_batches_(mesh.size(kMicroAxis)),
        ready_(graph.value_count()) {}

  // The tick of each of the node's runs. Nodes must come in order.
  std::vector<int> Time(const Node& node) {
    const bool transfer = node.op == &ops::kTransfer;
    std::vector<int> ticks(Repeats(graph_, node) ? micro_batches_ : 1);
    for (int micro = 0; micro < std::ssize(ticks); ++micro) {
      int& tick = ticks[micro] = transfer ? TransferTick(node.origin, micro) : Earliest(node.origin, micro);
      for (const ValueId input : node.inputs) {
        const std::vector<int>& ready = ready_[input];
        const bool joins = ticks.size() == 1 && !OverMicroBatches(graph_, input).broadcast();
        if (!ready.empty()) tick = std::max(tick, joins || ready.size() == 1 ? ready.back() : ready[micro]);
      }
    }
    std::vector<int> ready = Accumulates(graph_, node) ? std::vector{ticks.back()} : ticks;
    for (int& tick : ready) tick += transfer ? 1 : 0;
    for (const ValueId output : node.outputs) ready_[output] = ready;
    return ticks;
  }

 private:
  // The place of a pass among those that a stage runs in one direction.
  int Turn(int chunk, int micro) const {
    return (micro / stages_ * chunks_ + chunk) * stages_ + micro % stages_;
  }
  int Hop() const { return chunks_ > 1 ? 2 : 1; }

  int Forward(int stage, int micro) const {
    return Hop() * (stage % stages_) + 2 * Turn(stage / stages_, micro);
  }

  int Backward(int stage, int micro) const {
    return Forward(chunks_ * stages_ - 1, 0) + 1 + Hop() * (stages_ - 1 - stage % stages_) +
           2 * Turn(chunks_ - 1 - stage / stages_, micro);
  }

  int Earliest(const Origin& origin, int micro) const {
    if (origin.stage == kEveryStage) return 0;
    return origin.role == Role::kBackward ? Backward(origin.stage, micro) : Forward(origin.stage, micro);
  }

  // Two stages must meet for a transfer, so one that can wait does, until all are done.
  int TransferTick(const Origin& reader, int micro) const {
    if (reader.role == Role::kUpdate) return Backward(0, micro_batches_ - 1);
    return std::max(Earliest(reader, micro) - Hop(), 0);
  }

  const Graph& graph_;
  int stages_;
  int chunks_;
  int micro_batches_;
  std::vector<std::vector<int>> ready_;  // For each value, and each micro-batch if it repeats.
};

// A collective over what the batch alone decides, such as the count of its targets, is then long over when
// needed.
bool StartsEarly(const Graph& graph, const Node& node) {
  return node.op == &ops::kReshard && node.attrs.As<ops::ReshardAttrs>().mesh_axis != kMicroAxis &&
         !graph.info(node.inputs[0]).sharding[node.attrs.As<ops::ReshardAttrs>().mesh_axis].broadcast() &&
         !Repeats(graph, node);
}

}  // namespace

bool Accumulates(const Graph& graph, const Node& node) {
  return node.op == &ops::kReshard && OverMicroBatches(graph, node.inputs[0]).partial() &&
         OverMicroBatches(graph, node.outputs[0]).broadcast();
}

bool Repeats(const Graph& graph, const Node& node) {
  return node.origin.transient || Accumulates(graph, node) ||
         std::ranges::any_of(node.outputs,
                             [&](ValueId output) { return !OverMicroBatches(graph, output).broadcast(); });
}

std::vector<Instance> ScheduleStage(const Graph& graph, const Mesh& mesh, int stage) {
  Clock clock(graph, mesh);
  std::vector<std::tuple<int, bool, int, int>> keys;
  for (int index = 0; index < std::ssize(graph.nodes); ++index) {
    const Node& node = graph.nodes[index];
    const std::vector<int> ticks = clock.Time(node);
    const bool transfer = node.op == &ops::kTransfer;
    const bool everywhere = node.origin.stage == kEveryStage;
    const bool here = !everywhere && mesh.HostOf(node.origin.stage) == stage;
    if (here ||
        (transfer && (everywhere || mesh.HostOf(node.attrs.As<ops::TransferAttrs>().from) == stage))) {
      for (int micro = 0; micro < std::ssize(ticks); ++micro)
        keys.emplace_back(ticks[micro], transfer, index, micro);
    } else if (everywhere && ticks[0] == 0 && StartsEarly(graph, node)) {
      keys.emplace_back(-1, false, index, 0);
    }
  }
  std::ranges::sort(keys);
  std::vector<Instance> order;
  order.reserve(keys.size());
  for (const auto& [tick, transfer, index, micro] : keys) order.push_back({index, micro});
  return order;
}

}  // namespace sluice

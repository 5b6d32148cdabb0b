// Stages are consecutive runs of the trunk. What follows from weights alone runs where those are kept, and
// what follows from no weight runs on every stage that needs it.
#include <algorithm>
#include <limits>
#include <numeric>
#include <set>

#include "core/base/status.h"
#include "core/ops/collectives.h"
#include "scheduler/cost/cost_model.h"
#include "scheduler/rewrite/layers.h"
#include "scheduler/rewrite/rewriter.h"
#include "scheduler/sharding/passes.h"

namespace sluice {
namespace {

struct StagePin {
  ValueId value = kNoValue;
  int stage = 0;
  Origin origin;
};

std::vector<StagePin> TakePins(Graph& graph) {
  std::vector<StagePin> pins;
  if (std::ranges::count(graph.nodes, &ops::kOnStage, &Node::op) == 0) return pins;
  Rewriter rewriter(graph);
  for (int index = 0; index < std::ssize(graph.nodes); ++index) {
    const Node& node = rewriter.node(index);
    if (node.op != &ops::kOnStage) continue;
    pins.push_back({node.inputs[0], node.attrs.As<ops::StageAttrs>().stage, node.origin});
    rewriter.Bypass(index, pins.back().value);
  }
  rewriter.Finish();
  return pins;
}

// That a position of the trunk be on a stage.
struct Wish {
  int position = 0;
  int stage = 0;
};

// Finds the cuts that grant the most wishes and then make the slowest stage fastest.
class Balancer {
 public:
  Balancer(const Graph& graph, const Trunk& trunk, const CompileOptions& options,
           const std::vector<Wish>& wishes, const std::set<int>& cuts)
      : stages_(options.strategy.stages()),
        cuts_(cuts.begin(), cuts.end()),
        seconds_before_(cuts.size()),
        send_seconds_(cuts.size()),
        granted_before_(stages_, std::vector<int>(cuts.size())) {
    const Mesh mesh = options.strategy.mesh();
    for (size_t cut = 1; cut < cuts_.size(); ++cut) {
      seconds_before_[cut] = seconds_before_[cut - 1];
      for (int position = cuts_[cut - 1]; position < cuts_[cut]; ++position) {
        const Node& node = graph.nodes[trunk.nodes[position]];
        seconds_before_[cut] += KernelSeconds(graph.SpecOf(node), options.rates, mesh.size(kTensorAxis));
      }
      // The backward pass triples the work, but only doubles the traffic.
      const auto bytes = static_cast<double>(trunk.crossing_bytes[cuts_[cut]]);
      send_seconds_[cut] = SendSeconds(bytes, mesh, kStageAxis, options.rates) * 2 / 3;
    }
    for (const Wish& wish : wishes)
      ++granted_before_[wish.stage][std::ranges::upper_bound(cuts_, wish.position) - cuts_.begin()];
    for (std::vector<int>& counts : granted_before_)
      std::partial_sum(counts.begin(), counts.end(), counts.begin());
  }

  // The stage of each position.
  std::vector<int> Run() const {
    std::vector<std::vector<Best>> best(stages_ + 1, std::vector<Best>(cuts_.size()));
    best[0][0] = {.faults = 0};
    for (int stage = 0; stage < stages_; ++stage) {
      for (size_t begin = 0; begin < cuts_.size(); ++begin) {
        if (best[stage][begin].faults == Best().faults) continue;
        for (size_t end = begin; end < cuts_.size(); ++end)
          best[stage + 1][end] =
              std::min(best[stage + 1][end], Extended(best[stage][begin], stage, begin, end));
      }
    }
    std::vector<int> stage_of(cuts_.back());
    size_t end = cuts_.size() - 1;
    for (int stage = stages_; stage-- > 0;) {
      const size_t begin = best[stage + 1][end].last_cut;
      std::fill(stage_of.begin() + cuts_[begin], stage_of.begin() + cuts_[end], stage);
      end = begin;
    }
    return stage_of;
  }

 private:
  struct Best {
    int faults = std::numeric_limits<int>::max();  // Empty stages, less granted wishes.
    double slowest = 0;
    double squares = 0;  // Keeps the other stages even.
    size_t last_cut = 0;

    auto operator<=>(const Best&) const = default;
  };

  Best Extended(const Best& before, int stage, size_t begin, size_t end) const {
    const double seconds = seconds_before_[end] - seconds_before_[begin] + send_seconds_[end];
    const int granted = granted_before_[stage][end] - granted_before_[stage][begin];
    return {before.faults + (begin == end ? 1 : 0) - 2 * granted, std::max(before.slowest, seconds),
            before.squares + seconds * seconds, begin};
  }

  int stages_;
  std::vector<int> cuts_;  // The positions at which a stage may begin, and the end.
  std::vector<double> seconds_before_;
  std::vector<double> send_seconds_;
  std::vector<std::vector<int>> granted_before_;  // For each stage and cut.
};

class StageAssigner {
 public:
  StageAssigner(Graph& graph, const CompileOptions& options, const VariableHomes& homes,
                std::vector<StagePin> pins)
      : graph_(graph), options_(options), homes_(homes), pins_(std::move(pins)), trunk_(FindTrunk(graph)) {}

  void Run() {
    std::set<int> cuts{0, static_cast<int>(trunk_.nodes.size())};
    for (const Trunk::Layer& layer : trunk_.layers) cuts.insert(layer.begin);
    std::vector<Wish> wishes;
    for (size_t i = 0; i < graph_.variables.size(); ++i) {
      const Variable& variable = graph_.variables[i];
      if (homes_.contains(variable.name) && trunk_.first_use[i] >= 0)
        wishes.push_back({trunk_.first_use[i], variable.stage});
    }
    const std::vector<int> positions = PositionsOfPins();
    if (!graph_.status().ok()) return;
    for (size_t i = 0; i < pins_.size(); ++i) {
      wishes.push_back({positions[i], pins_[i].stage});
      cuts.insert({positions[i], positions[i] + 1});
    }
    const std::vector<int> stages = Balancer(graph_, trunk_, options_, wishes, cuts).Run();
    for (size_t i = 0; i < pins_.size(); ++i) {
      if (stages[positions[i]] != pins_[i].stage)
        Refuse(pins_[i], ", but other pins put what runs before it later, or what runs after it earlier");
    }
    for (size_t position = 0; position < stages.size(); ++position)
      graph_.nodes[trunk_.nodes[position]].origin.stage = stages[position];
    for (size_t i = 0; i < graph_.variables.size(); ++i) {
      Variable& variable = graph_.variables[i];
      if (variable.kind != Variable::Kind::kOptimizer && !homes_.contains(variable.name))
        variable.stage = trunk_.first_use[i] < 0 ? 0 : stages[trunk_.first_use[i]];
    }
  }

 private:
  void Refuse(const StagePin& pin, std::string_view why) {
    graph_.origin = pin.origin;
    graph_.Fail(Invalid("a value is pinned to stage ", pin.stage, why));
  }

  // Of the node that makes each pinned value, or else that first reads it.
  std::vector<int> PositionsOfPins() {
    std::vector<int> position_of(graph_.value_count(), -1);
    for (int position = static_cast<int>(trunk_.nodes.size()); position-- > 0;) {
      const Node& node = graph_.nodes[trunk_.nodes[position]];
      for (const ValueIds* values : {&node.inputs, &node.outputs}) {
        for (const ValueId value : *values) position_of[value] = position;
      }
    }
    for (size_t i = 0; i < graph_.variables.size(); ++i)
      position_of[graph_.variables[i].value] = trunk_.first_use[i];
    std::vector<int> positions;
    for (const StagePin& pin : pins_) {
      if (pin.stage >= options_.strategy.stages())
        Refuse(pin,
               absl::StrCat(", but the job's ", options_.strategy.stages(), " pipeline stages count from 0"));
      if (positions.emplace_back(position_of[pin.value]) < 0)
        Refuse(pin, ", but is no activation and is read by none; pin a layer's weight or result");
    }
    return positions;
  }

  Graph& graph_;
  const CompileOptions& options_;
  const VariableHomes& homes_;
  std::vector<StagePin> pins_;
  Trunk trunk_;
};

}  // namespace

void AssignStages(Graph& graph, const CompileOptions& options, const VariableHomes& homes) {
  const int stages = options.strategy.stages();
  const int chunks = options.strategy.interleave;
  if (stages > 1 && homes.empty() && !graph.nodes.empty()) {
    if (const int layers = CountLayers(graph); stages > layers) {
      graph.origin = {};
      return graph.Fail(WithCause({chunks > 1 ? Cause::Kind::kInterleave : Cause::Kind::kPipeline},
                                  Invalid("the job has ", options.strategy.pipeline, " pipeline stages",
                                          chunks > 1 ? absl::StrCat(" of ", chunks, " chunks") : "",
                                          ", but each needs a layer, and the model has ", layers)));
    }
  }
  std::vector<StagePin> pins = TakePins(graph);
  if (stages > 1) {
    StageAssigner(graph, options, homes, std::move(pins)).Run();
  } else {
    for (Variable& variable : graph.variables) {
      if (variable.kind != Variable::Kind::kOptimizer) variable.stage = 0;
    }
  }

  std::vector<int> stage_of = graph.Stages();
  for (Node& node : graph.nodes) {
    if (node.origin.stage == kEveryStage) {
      for (const ValueId input : node.inputs)
        node.origin.stage = std::max(node.origin.stage, stage_of[input]);
    }
    for (const ValueId output : node.outputs) stage_of[output] = node.origin.stage;
  }
}

}  // namespace sluice

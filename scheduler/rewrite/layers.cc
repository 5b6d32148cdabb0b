#include "scheduler/rewrite/layers.h"

#include <algorithm>
#include <map>

#include "core/ops/collectives.h"
#include "scheduler/rewrite/lineage.h"

namespace sluice {
namespace {

struct LayerName {
  std::string text;
  bool is_block = false;
};

// A weight's block within `skipped` others; or else its name without the last part.
LayerName LayerNameOf(const Variable& weight, size_t skipped) {
  if (skipped < weight.blocks.size()) return {weight.blocks[skipped], true};
  return {weight.name.substr(0, weight.name.rfind('.'))};
}

// Looks inside a block that holds most of the weights, if it has blocks of its own.
std::vector<LayerName> LayerNames(const std::vector<const Variable*>& weights) {
  std::vector<LayerName> names;
  names.reserve(weights.size());
  for (const Variable* weight : weights) names.push_back(LayerNameOf(*weight, 0));
  for (size_t skipped = 1;; ++skipped) {
    std::map<std::string, size_t> counts;
    for (const LayerName& name : names) counts[name.text] += name.is_block ? 1 : 0;
    std::vector<LayerName> inner = names;
    bool found = false;
    for (size_t i = 0; i < names.size(); ++i) {
      if (2 * counts[names[i].text] <= names.size()) continue;
      inner[i] = LayerNameOf(*weights[i], skipped);
      found = found || inner[i].is_block;
    }
    if (!found) return names;
    names = std::move(inner);
  }
}

std::vector<int> FirstUses(const Graph& graph, const std::vector<Lineage>& lineage,
                           const std::vector<int>& trunk) {
  const std::vector<int> producers = graph.Producers();
  std::vector<int> needed_at(graph.value_count(), -1);
  for (int position = 0; position < std::ssize(trunk); ++position) {
    for (ValueIds open = graph.nodes[trunk[position]].inputs; !open.empty();) {
      const ValueId value = open.back();
      open.pop_back();
      if (!lineage[value].weights_alone() || needed_at[value] >= 0) continue;
      needed_at[value] = position;
      if (producers[value] >= 0) std::ranges::copy(graph.nodes[producers[value]].inputs, back_inserter(open));
    }
  }
  std::vector<int> uses;
  uses.reserve(graph.variables.size());
  for (const Variable& variable : graph.variables) uses.push_back(needed_at[variable.value]);
  return uses;
}

std::vector<int64_t> CrossingBytes(const Graph& graph, const std::vector<int>& trunk) {
  std::vector<int> last_read(graph.value_count(), -1);
  for (int position = 0; position < std::ssize(trunk); ++position) {
    for (const ValueId input : graph.nodes[trunk[position]].inputs) last_read[input] = position;
  }
  std::vector<int64_t> crossing(trunk.size() + 1);
  for (int position = 0; position < std::ssize(trunk); ++position) {
    crossing[position + 1] += crossing[position];
    for (const ValueId output : graph.nodes[trunk[position]].outputs) {
      if (last_read[output] < 0) continue;
      crossing[position + 1] += graph.info(output).type.bytes();
      crossing[last_read[output] + 1] -= graph.info(output).type.bytes();
    }
  }
  return crossing;
}

void FindLayers(const Graph& graph, Trunk& trunk) {
  std::multimap<int, const Variable*> by_use;
  for (size_t i = 0; i < graph.variables.size(); ++i) {
    if (trunk.first_use[i] >= 0) by_use.emplace(trunk.first_use[i], &graph.variables[i]);
  }
  std::vector<int> uses;
  std::vector<const Variable*> weights;
  for (const auto& [position, weight] : by_use) {
    uses.push_back(position);
    weights.push_back(weight);
  }
  const std::vector<LayerName> names = LayerNames(weights);
  std::map<std::string, int> ends;
  for (size_t i = 0; i < names.size(); ++i) ends[names[i].text] = uses[i];

  int end = -1;  // Of all layers so far. One that begins before it is a part of them.
  int blocks = 0;
  for (size_t i = 0; i < names.size(); ++i) {
    if (uses[i] > end) {
      int begin = end < 0 ? 0 : uses[i];
      for (int earlier = begin - 1; earlier > end; --earlier) {
        if (trunk.crossing_bytes[earlier] < trunk.crossing_bytes[begin]) begin = earlier;
      }
      trunk.layers.push_back({names[i].text, begin});
      blocks += names[i].is_block ? 1 : 0;
    }
    end = std::max(end, ends[names[i].text]);
  }
  const bool mostly_blocks = 2 * std::ranges::count(names, true, &LayerName::is_block) > std::ssize(names);
  trunk.counted_layers = std::max(mostly_blocks ? blocks : static_cast<int>(trunk.layers.size()), 1);
}

}  // namespace

Trunk FindTrunk(const Graph& graph) {
  const std::vector<Lineage> lineage = LineageOf(graph);
  Trunk trunk;
  for (int index = 0; index < std::ssize(graph.nodes); ++index) {
    const Node& node = graph.nodes[index];
    if (node.origin.role == Role::kForward && lineage[node.outputs[0]].trunk()) trunk.nodes.push_back(index);
  }
  trunk.crossing_bytes = CrossingBytes(graph, trunk.nodes);
  trunk.first_use = FirstUses(graph, lineage, trunk.nodes);
  FindLayers(graph, trunk);
  return trunk;
}

int CountLayers(const Graph& forward) {
  int count = FindTrunk(forward).counted_layers;
  for (const Node& node : forward.nodes) {
    if (node.op == &ops::kOnStage) count = std::max(count, node.attrs.As<ops::StageAttrs>().stage + 1);
  }
  return count;
}

}  // namespace sluice

#include "scheduler/rewrite/layers.h"

#include <algorithm>
#include <map>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "core/ops/collectives.h"
#include "scheduler/rewrite/lineage.h"

namespace sluice {
namespace {

struct LayerName {
  std::string text;
  bool numbered = false;
};

// A weight's name up to its number, after `skipped` other numbers; or else without its last part.
LayerName LayerNameOf(const std::string& weight, int skipped) {
  const std::vector<std::string_view> parts = absl::StrSplit(weight, '.');
  for (auto part = parts.begin(); part != parts.end(); ++part) {
    if (!part->empty() && std::ranges::all_of(*part, absl::ascii_isdigit) && skipped-- == 0)
      return {absl::StrJoin(parts.begin(), part + 1, "."), true};
  }
  return {weight.substr(0, weight.rfind('.'))};
}

// Looks inside a block that holds most of the weights, if it has numbered blocks of its own.
std::vector<LayerName> LayerNames(const std::vector<std::string>& weights) {
  std::vector<LayerName> names;
  names.reserve(weights.size());
  for (const std::string& weight : weights) names.push_back(LayerNameOf(weight, 0));
  for (int skipped = 1;; ++skipped) {
    std::map<std::string, size_t> counts;
    for (const LayerName& name : names) counts[name.text] += name.numbered ? 1 : 0;
    std::vector<LayerName> inner = names;
    bool found = false;
    for (size_t i = 0; i < names.size(); ++i) {
      if (2 * counts[names[i].text] <= names.size()) continue;
      inner[i] = LayerNameOf(weights[i], skipped);
      found = found || inner[i].numbered;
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
  std::multimap<int, std::string> by_use;
  for (size_t i = 0; i < graph.variables.size(); ++i) {
    if (trunk.first_use[i] >= 0) by_use.emplace(trunk.first_use[i], graph.variables[i].name);
  }
  std::vector<int> uses;
  std::vector<std::string> weights;
  for (const auto& [position, name] : by_use) {
    uses.push_back(position);
    weights.push_back(name);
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
      blocks += names[i].numbered ? 1 : 0;
    }
    end = std::max(end, ends[names[i].text]);
  }
  const bool mostly_blocks = 2 * std::ranges::count(names, true, &LayerName::numbered) > std::ssize(names);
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

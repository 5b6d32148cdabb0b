#include "scheduler/rewrite/rewriter.h"

#include <algorithm>
#include <numeric>
#include <tuple>

namespace sluice {

Rewriter::Rewriter(Graph& graph) : graph_(graph), producers_(graph.Producers()), places_(graph.nodes.size()) {
  for (const std::vector<int>& readers : graph.Consumers())
    readers_.emplace_back(readers.begin(), readers.end());
  std::iota(places_.begin(), places_.end(), 0);
  for (const GraphConstant& constant : graph.constants) constant_sources_.insert(constant.value);
  for (const Variable& variable : graph.variables) {
    if (variable.updated == kNoValue) constant_sources_.insert(variable.value);
  }
}

std::optional<int> Rewriter::SoleReader(ValueId value) const {
  const std::set<int>& all = readers_[value];
  if (all.size() != 1 || all.contains(Graph::kResult)) return std::nullopt;
  return *all.begin();
}

bool Rewriter::IsConstant(ValueId value) const {
  if (producer(value) < 0) return constant_sources_.contains(value);
  const Origin& origin = node(producer(value)).origin;
  return origin.rate == Rate::kOnce && !origin.synthetic;
}

void Rewriter::Replace(int index, Node replacement) {
  Node& node = graph_.nodes[index];
  for (const ValueId input : node.inputs) readers_[input].erase(index);
  node = std::move(replacement);
  for (const ValueId input : node.inputs) readers_[input].insert(index);
  for (const ValueId output : node.outputs) producers_[output] = index;
}

void Rewriter::Bypass(int index, ValueId value) {
  const ValueId output = node(index).outputs[0];
  Erase(index);
  for (const int reader : std::exchange(readers_[output], {})) {
    readers_[value].insert(reader);
    if (reader != Graph::kResult) {
      std::ranges::replace(graph_.nodes[reader].inputs, output, value);
      continue;
    }
    for (ValueId* result : graph_.Results()) {
      if (*result == output) *result = value;
    }
  }
}

ValueId Rewriter::Insert(int index, Rate rate, const std::function<ValueId()>& build) {
  graph_.origin = node(index).origin;
  graph_.origin.rate = rate;
  const auto first = static_cast<int>(graph_.nodes.size());
  const ValueId result = build();
  producers_.resize(graph_.value_count(), -1);
  readers_.resize(graph_.value_count());
  places_.resize(graph_.nodes.size(), int{places_[index]});
  for (int added = first; added < std::ssize(graph_.nodes); ++added) Replace(added, node(added));
  return result;
}

void Rewriter::Finish() {
  std::vector<Node> nodes = std::exchange(graph_.nodes, {});
  std::vector<int64_t> waiting_for(nodes.size());
  std::set<std::tuple<int, int>> ready;
  for (int index = 0; index < std::ssize(nodes); ++index) {
    if (nodes[index].op == nullptr) continue;
    const std::set<ValueId> inputs(nodes[index].inputs.begin(), nodes[index].inputs.end());
    waiting_for[index] = std::ranges::count_if(inputs, [&](ValueId input) { return producer(input) >= 0; });
    if (waiting_for[index] == 0) ready.emplace(places_[index], index);
  }
  while (!ready.empty()) {
    const int index = std::get<1>(ready.extract(ready.begin()).value());
    for (const ValueId output : graph_.nodes.emplace_back(std::move(nodes[index])).outputs) {
      for (const int reader : readers_[output]) {
        if (reader != Graph::kResult && --waiting_for[reader] == 0) ready.emplace(places_[reader], reader);
      }
    }
  }
}

void Followers::Insert() {
  const auto append = [&](const ValueIds& values) {
    for (const ValueId value : values) {
      if (value < std::ssize(of_value_))
        std::ranges::move(of_value_[value], std::back_inserter(graph_.nodes));
    }
  };
  std::vector<Node> nodes = std::exchange(graph_.nodes, {});
  append(graph_.Sources());
  for (Node& node : nodes) {
    const ValueIds outputs = node.outputs;
    graph_.nodes.push_back(std::move(node));
    append(outputs);
  }
}

}  // namespace sluice

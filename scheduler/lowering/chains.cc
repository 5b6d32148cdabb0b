// A kernel draws to itself the later ones that stream what it does. Only kernels move, and only to where all
// that they need is there, so ranks keep their order of collectives.
#include <algorithm>
#include <set>

#include "absl/strings/str_cat.h"
#include "core/ops/chain.h"
#include "scheduler/lowering/passes.h"
#include "scheduler/lowering/storage.h"
#include "scheduler/rewrite/rewriter.h"

namespace sluice {
namespace {

// Smaller tensors stay in the cache anyway.
constexpr int64_t kFewestElements = 1 << 14;
// A kernel that runs early holds its result's memory for longer.
constexpr int kMostPassed = 24;
constexpr size_t kMostKernels = 6;

class Chainer {
 public:
  Chainer(Graph& graph, const Target& target)
      : graph_(graph),
        target_(target),
        storage_(graph),
        dependencies_(Dependencies(graph)),
        producers_(graph.Producers()),
        done_(graph.nodes.size()) {
    for (const Variable& variable : graph.variables) {
      if (variable.updated != kNoValue) updaters_.insert(storage_.writer(variable.updated));
    }
    nodes_ = std::exchange(graph.nodes, {});
  }

  void Run() {
    for (int index = 0; index < std::ssize(nodes_); ++index) {
      if (done_[index] || IsView(index)) continue;
      std::vector<int> kernels{index};
      while (kernels.size() < kMostKernels && Extend(kernels)) {
      }
      Append(kernels.size() == 1 ? nodes_[index] : NodeFor(kernels));
      for (const int kernel : kernels) done_[kernel] = true;
    }
    for (const ValueId result : graph_.ResultValues()) AppendView(result);
  }

 private:
  bool IsView(int index) const { return index >= 0 && nodes_[index].op->kind == OpKind::kView; }

  Streams StreamsOf(int index) const {
    const Node& node = nodes_[index];
    if (node.op->streams == nullptr || node.origin.rate != Rate::kStep || updaters_.contains(index))
      return {};
    return node.op->streams(graph_.SpecOf(node));
  }

  // The memory that they stream.
  std::set<ValueId> Streamed(const std::vector<int>& kernels) const {
    std::set<ValueId> roots;
    for (const int index : kernels) {
      const Streams streams = StreamsOf(index);
      const auto add = [&](const std::vector<size_t>& operands, const ValueIds& values) {
        for (const size_t i : operands) {
          if (i < values.size() && graph_.info(values[i]).type.size() >= kFewestElements)
            roots.insert(storage_.root(values[i]));
        }
      };
      add(streams.inputs, nodes_[index].inputs);
      add(streams.outputs, nodes_[index].outputs);
    }
    return roots;
  }

  bool MayFollow(const std::vector<int>& kernels, const std::set<ValueId>& streamed, int index) const {
    const Node& node = nodes_[index];
    const Streams streams = StreamsOf(index);
    if (streams.leads || !RunTogether(node.origin, nodes_[kernels[0]].origin)) return false;
    const auto is_member = [&](int other) { return std::ranges::count(kernels, other) > 0; };
    bool shares = false;
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      const bool in_step =
          std::ranges::count(streams.inputs, i) > 0 && streamed.contains(storage_.root(node.inputs[i]));
      if (!in_step && is_member(storage_.writer(node.inputs[i]))) return false;
      shares |= in_step;
    }
    return shares && std::ranges::all_of(dependencies_[index], [&](int before) {
             if (IsView(before)) before = storage_.writer(nodes_[before].outputs[0]);
             return before < 0 || done_[before] || is_member(before);
           });
  }

  bool Extend(std::vector<int>& kernels) const {
    const std::set<ValueId> streamed = Streamed(kernels);
    std::set<int> readers;
    for (const ValueId value : streamed) {
      for (const int reader : storage_.readers(value)) {
        if (reader > kernels[0] && reader <= kernels.back() + kMostPassed) readers.insert(reader);
      }
    }
    for (const int reader : readers) {
      if (done_[reader] || std::ranges::count(kernels, reader) > 0 || !MayFollow(kernels, streamed, reader))
        continue;
      kernels.push_back(reader);
      if (target_.HasKernel(graph_.SpecOf(NodeFor(kernels)))) return true;
      kernels.pop_back();
    }
    return false;
  }

  Node NodeFor(const std::vector<int>& kernels) const {
    const auto is_member = [&](int index) { return std::ranges::count(kernels, index) > 0; };
    std::vector<const Node*> links;
    ValueIds results;
    for (const int index : kernels) {
      for (ValueId input : nodes_[index].inputs) {
        const auto place = std::ssize(links);
        for (; is_member(storage_.writer(input)) && IsView(producers_[input]);
             input = nodes_[producers_[input]].inputs[0]) {
          const Node* view = &nodes_[producers_[input]];
          if (std::ranges::count(links, view) == 0) links.insert(links.begin() + place, view);
        }
      }
      links.push_back(&nodes_[index]);
      std::ranges::copy_if(nodes_[index].outputs, std::back_inserter(results), [&](ValueId output) {
        return !std::ranges::all_of(storage_.readers(output), is_member);
      });
    }
    Node chain = ops::ChainOf(graph_, links, results);
    chain.attrs.As<ops::ChainAttrs>().apart =
        target_.properties().library_epilogues && StreamsOf(kernels[0]).leads;
    if (const Origin& last = links.back()->origin; ToString(last) != ToString(chain.origin)) {
      chain.origin.scope = absl::StrCat(ToString(chain.origin), " to ", last.scope);
      chain.origin.location = last.location;
    }
    return chain;
  }

  void AppendView(ValueId value) {
    const int index = producers_[value];
    if (!IsView(index) || done_[index]) return;
    done_[index] = true;
    Append(nodes_[index]);
  }

  // After the views that it reads.
  void Append(Node node) {
    for (const ValueId input : node.inputs) AppendView(input);
    graph_.nodes.push_back(std::move(node));
  }

  Graph& graph_;
  const Target& target_;
  Storage storage_;
  std::vector<std::vector<int>> dependencies_;
  std::vector<int> producers_;
  std::set<int> updaters_;  // They write over their variables.
  std::vector<Node> nodes_;
  std::vector<bool> done_;
};

}  // namespace

void FormChains(Graph& graph, const Target& target) { Chainer(graph, target).Run(); }

}  // namespace sluice

// Until autodiff a user's op is just its nodes, between marks that every pass lets a value through.
#include <algorithm>

#include "core/ops/given_gradient.h"
#include "scheduler/rewrite/rewriter.h"
#include "scheduler/training/passes.h"

namespace sluice {

void LinkGivenGradients(Graph& graph) {
  std::vector<ValueIds> marked(graph.given_gradients.size());
  for (Node& node : graph.nodes) {
    if (node.op == &ops::kOpInput) marked[node.attrs.As<ops::MarkAttrs>().op].push_back(node.outputs[0]);
    if (node.op != &ops::kOpResult) continue;
    const ValueIds& inputs = marked[node.attrs.As<ops::MarkAttrs>().op];
    node.inputs.insert(node.inputs.end(), inputs.begin(), inputs.end());
  }
}

void UnmarkOps(Graph& graph) {
  graph.given_gradients.clear();
  const auto is_mark = [](const Node& node) {
    return node.op == &ops::kOpInput || node.op == &ops::kOpResult || node.op == &ops::kDetach;
  };
  if (std::ranges::none_of(graph.nodes, is_mark)) return;
  Rewriter rewriter(graph);
  for (int index = 0; index < std::ssize(graph.nodes); ++index) {
    const Node& node = rewriter.node(index);
    if (is_mark(node)) rewriter.Bypass(index, node.inputs[0]);
  }
  rewriter.Finish();
}

}  // namespace sluice

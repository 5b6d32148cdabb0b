// relu(product + bias + residual), or any part of it, also with views in between.
#include <ranges>

#include "core/ops/build.h"
#include "core/ops/ops.h"
#include "scheduler/channels.h"
#include "scheduler/passes.h"
#include "scheduler/patterns.h"

namespace sluice {
namespace {

// What an elementwise node adds to `value`, if that is all that it does.
std::optional<ValueId> TermAddedTo(const Node& node, ValueId value) {
  const Expr& expr = node.attrs.expr();
  const Instr& sum = expr.code[expr.results[0]];
  if (node.inputs.size() != 2 || node.inputs[0] == node.inputs[1] || expr.code.size() != 3 ||
      sum.op != ScalarOp::kAdd) {
    return std::nullopt;
  }
  return node.inputs[node.inputs[0] == value ? 1 : 0];
}

// Undoes `views` on a value of the type that they end in.
ValueId ViewBackwards(const Rewriter& rewriter, const std::vector<int>& views, ValueId value) {
  Graph& graph = rewriter.graph();
  for (const int index : std::views::reverse(views)) {
    // NOLINTNEXTLINE(performance-unnecessary-copy-initialization): adding a node moves the list.
    const Node view = rewriter.node(index);
    const TensorType type = graph.type(view.inputs[0]);
    if (view.op == &ops::kTranspose) {
      Shape inverse(type.shape.size());
      for (int64_t axis = 0; axis < type.rank(); ++axis) inverse[view.attrs.Ints("order")[axis]] = axis;
      value = ops::Transpose(graph, value, inverse);
    } else {
      value = graph.Add(ops::kReshape, {value}, {{"shape", type.shape}});
    }
    graph.info(value).type.layout = type.layout;
  }
  return value;
}

void Absorb(Rewriter& rewriter, int index) {
  Graph& graph = rewriter.graph();
  Node product = rewriter.node(index);
  std::optional<ChannelTrail> trail = ChannelTrail::From(rewriter, index);
  // Of the backward pass, only an image's gradient gains: a sum with another path's then hides in the
  // product.
  const bool backward = product.origin.role != Role::kForward;
  if (!trail || (backward && (product.op != &ops::kConvGradInput || product.attrs.Int("groups") > 1))) return;
  // No 16-bit kernel has an epilogue.
  if (graph.type(product.inputs[0]).dtype != DType::kF32) return;
  const Shape vector{trail->channels()};
  const auto append = [&](Rate rate, const std::function<ValueId()>& build) {
    product.inputs.push_back(rewriter.Insert(index, rate, build));
  };
  while (const std::optional<int> next = trail->NextMap()) {
    const bool relu = ops::SoleScalarOp(graph, rewriter.node(*next)) == ScalarOp::kRelu;
    const std::optional<ValueId> term = TermAddedTo(rewriter.node(*next), trail->value());
    const bool plain = product.inputs.size() == 2;
    // To wait for the term would keep this gradient's operands alive.
    if (backward && term && rewriter.producer(*term) > index) break;
    if (relu) {
      product.attrs.Set("relu", 1);
    } else if (term && plain && trail->IsPerChannel(*term) && graph.type(*term).size() == vector[0]) {
      append(product.origin.rate, [&] { return ops::Reshape(graph, *term, vector); });
    } else if (term && product.inputs.size() < 4 && graph.type(*term) == graph.type(trail->value())) {
      if (plain) append(Rate::kOnce, [&] { return ops::Fill(graph, vector, DType::kF32, 0); });
      append(product.origin.rate, [&] { return ViewBackwards(rewriter, trail->views(), *term); });
    } else {
      break;
    }
    rewriter.Bypass(*next, trail->value());
    if (relu) break;
  }
  rewriter.Replace(index, std::move(product));
}

constexpr Pattern kPatterns[] = {
    {&ops::kConv, Absorb}, {&ops::kConvGradInput, Absorb}, {&ops::kMatMul, Absorb}};

}  // namespace

void AbsorbEpilogues(Graph& graph, const Target& target) {
  if (!target.properties().epilogues) return;
  Rewriter rewriter(graph);
  ApplyPatterns(rewriter, kPatterns);
  rewriter.Finish();
}

}  // namespace sluice

#include <algorithm>

#include "core/ops/build.h"
#include "core/ops/head.h"
#include "scheduler/rewrite/lineage.h"
#include "scheduler/rewrite/passes.h"
#include "scheduler/rewrite/patterns.h"
#include "scheduler/rewrite/precision.h"
#include "scheduler/rewrite/rewriter.h"

namespace sluice {
namespace {

// With fewer, the logits are no larger than other activations.
constexpr int64_t kManyClasses = 1024;

struct Head {
  Node product;
  ValueId bias = kNoValue;
};

// The input that the node adds to every row of its other one, or kNoValue.
ValueId BiasOf(const Graph& graph, const Node& node) {
  if (!node.attrs.Has<Expr>() || node.inputs.size() != 2 || node.outputs.size() != 1) return kNoValue;
  const std::vector<Instr>& code = node.attrs.As<Expr>().code;
  if (code.size() != 3 || code[2].op != ScalarOp::kAdd) return kNoValue;
  const auto bias = std::ranges::find(node.inputs, 1, [&](ValueId x) { return graph.type(x).rank(); });
  return bias != node.inputs.end() ? *bias : kNoValue;
}

// Follows the logits back through reshapes, widening and a bias, none of whose inputs has another reader.
std::optional<Head> FindHead(const Rewriter& rewriter, ValueId logits) {
  const Graph& graph = rewriter.graph();
  const int64_t classes = graph.shape(logits).back();
  Head head;
  for (ValueId value = logits; rewriter.producer(value) >= 0;) {
    const Node& node = rewriter.node(rewriter.producer(value));
    const TensorType type = graph.type(value);
    if (type.rank() == 0 || type.shape.back() != classes) break;
    if (node.op == &ops::kMatMul) {
      const bool biased = head.bias == kNoValue || graph.type(head.bias) == TensorType{type.dtype, {classes}};
      if (type.rank() != 2 || node.attrs.As<ops::Transposes>().a || !biased) break;
      head.product = node;
      return head;
    }
    if (head.bias == kNoValue && BiasOf(graph, node) != kNoValue) {
      head.bias = BiasOf(graph, node);
      value = node.inputs[node.inputs[0] == head.bias ? 1 : 0];
    } else if (node.op == &ops::kReshape ||
               (SourceOfCast(graph, node) != kNoValue && type.dtype == DType::kF32)) {
      value = node.inputs[0];
    } else {
      break;
    }
    if (!rewriter.SoleReader(value)) break;
  }
  return std::nullopt;
}

// Label smoothing adds up each row's logits, which is the row's product with the sum of the classes' weights.
ValueId RowTotals(Graph& graph, const Head& head) {
  const auto wide = [&](ValueId value) { return ops::Convert(graph, value, DType::kF32); };
  const ValueId x = wide(head.product.inputs[0]);
  const int64_t axis = head.product.attrs.As<ops::Transposes>().b ? 0 : 1;
  ValueId all = ops::Reduce(graph, ops::kReduceSum, wide(head.product.inputs[1]), {axis});
  all = ops::Reshape(graph, all, {graph.shape(x)[1]});
  const ValueId totals = ops::Reduce(graph, ops::kReduceSum, ops::Map(graph, ScalarOp::kMul, {x, all}), {1});
  if (head.bias == kNoValue) return totals;
  return ops::Map(graph, ScalarOp::kAdd, {totals, ops::SumAll(graph, wide(head.bias))});
}

ValueIds ClassSumsOf(Rewriter& rewriter, const Head& head, const Node& sums, bool widens_weight) {
  Graph& graph = rewriter.graph();
  ValueIds inputs = head.product.inputs;
  if (const int cast = rewriter.producer(inputs[1]); widens_weight && cast >= 0) {
    const ValueId stored = SourceOfCast(graph, rewriter.node(cast));
    if (stored != kNoValue && graph.type(inputs[1]).dtype == DType::kF32) inputs[1] = stored;
  }
  inputs.push_back(ops::Reshape(graph, sums.inputs[1], {graph.shape(inputs[0])[0]}));
  if (head.bias != kNoValue) inputs.push_back(head.bias);
  const ops::HeadAttrs attrs{.sums = sums.attrs.As<ops::ClassSumsAttrs>(),
                             .classes_first = head.product.attrs.As<ops::Transposes>().b,
                             .bias = head.bias != kNoValue};
  return graph.Add(ops::kHead, inputs, attrs, ops::kHeadSums);
}

}  // namespace

void RecognizeHeads(Graph& graph, Precision precision) {
  const std::vector<Lineage> lineage = LineageOf(graph);
  const bool mixed = precision == Precision::kBf16 || precision == Precision::kF16;
  Rewriter rewriter(graph);
  for (int index = 0, count = static_cast<int>(graph.nodes.size()); index < count; ++index) {
    if (rewriter.node(index).op != &ops::kClassSums) continue;
    const ValueId logits = rewriter.node(index).inputs[0];
    const Shape shape = graph.shape(logits);
    const std::set<int> readers = rewriter.readers(logits);
    const auto is_of_loss = [&](int reader) {
      return reader == index ||
             (reader != Graph::kResult && rewriter.node(reader).op == &ops::kReduceSum &&
              rewriter.node(reader).attrs.As<ops::ReduceAttrs>().axes == Shape{std::ssize(shape) - 1});
    };
    if (shape.back() < kManyClasses || !std::ranges::all_of(readers, is_of_loss)) continue;
    const std::optional<Head> head = FindHead(rewriter, logits);
    if (!head || !lineage[head->product.inputs[1]].weights_alone() ||
        graph.type(head->product.inputs[1]).size() == 0)
      continue;
    for (const int reader : readers) {
      const Node old = rewriter.node(reader);
      rewriter.Insert(reader, Rate::kStep, [&] {
        graph.origin = head->product.origin;
        const ValueIds made =
            reader == index ? ClassSumsOf(rewriter, *head, old, !mixed) : ValueIds{RowTotals(graph, *head)};
        for (size_t i = 0; i < made.size(); ++i) {
          const ops::ReshapeAttrs attrs{graph.shape(old.outputs[i])};
          graph.nodes.push_back({&ops::kReshape, {made[i]}, {old.outputs[i]}, attrs, graph.origin});
        }
        return kNoValue;
      });
      rewriter.Erase(reader);
    }
  }
  rewriter.Finish();
  RemoveDeadCode(graph);
}

void MergeHeadsWithGradients(Graph& graph) {
  if (std::ranges::count(graph.nodes, &ops::kHead, &Node::op) == 0) return;
  Rewriter rewriter(graph);
  std::vector<bool> after_head(graph.value_count());
  for (int index = 0; index < std::ssize(graph.nodes); ++index) {
    Node node = rewriter.node(index);
    const bool waits = std::ranges::any_of(node.inputs, [&](ValueId input) { return after_head[input]; });
    for (const ValueId output : node.outputs) after_head[output] = waits || node.op == &ops::kHead;
    if (node.op != &ops::kHead || node.origin.role != Role::kBackward) continue;
    const ValueIds inputs(node.inputs.begin(), node.inputs.end() - ops::kHeadSumGradients);
    const std::set<int>& readers = rewriter.readers(inputs[0]);
    const auto forward = std::ranges::find_if(readers, [&](int reader) {
      return reader != Graph::kResult && rewriter.node(reader).op == &ops::kHead &&
             rewriter.node(reader).inputs == inputs &&
             rewriter.node(reader).attrs.As<ops::HeadAttrs>().classes_first ==
                 node.attrs.As<ops::HeadAttrs>().classes_first;
    });
    if (forward == readers.end()) continue;
    graph.model_flops -= ops::kHead.flops(graph.SpecOf(rewriter.node(*forward)));
    if (waits) continue;
    std::ranges::copy(rewriter.node(*forward).outputs, node.outputs.begin());
    Merge(rewriter, *forward, index, std::move(node));
  }
  rewriter.Finish();
}

}  // namespace sluice

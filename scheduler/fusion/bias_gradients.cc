// A layer's weight gradient reads all of dy, so it can sum that for the bias as it goes.
#include <algorithm>

#include "core/ops/build.h"
#include "core/ops/ops.h"
#include "scheduler/fusion/passes.h"
#include "scheduler/rewrite/patterns.h"
#include "scheduler/rewrite/precision.h"

namespace sluice {
namespace {

// Whether the node's output holds its input's numbers, in row-major order as that does.
bool PassesOn(const Graph& graph, const Node& node) {
  const bool widens =
      SourceOfCast(graph, node) != kNoValue && graph.type(node.outputs[0]).dtype == DType::kF32;
  return (widens || node.op == &ops::kReshape) && graph.type(node.inputs[0]).layout.row_major() &&
         graph.type(node.outputs[0]).layout.row_major();
}

// A node that sums the rows, of `columns` elements, of `value` or of what repeats it.
std::optional<int> FindRowSum(const Rewriter& rewriter, ValueId value, int64_t columns) {
  const Graph& graph = rewriter.graph();
  const Shape shape = graph.shape(value);
  for (const int index : rewriter.readers(value)) {
    if (index == Graph::kResult) continue;
    const Node& reader = rewriter.node(index);
    if (reader.op == &ops::kReduceSum) {
      const Shape& axes = reader.attrs.As<ops::ReduceAttrs>().axes;
      if (!axes.empty() && axes.size() + 1 == shape.size() && axes.back() + 2 == std::ssize(shape) &&
          shape.back() == columns)
        return index;
    } else if (PassesOn(graph, reader)) {
      if (const std::optional<int> sum = FindRowSum(rewriter, reader.outputs[0], columns)) return sum;
    }
  }
  return std::nullopt;
}

void EraseIfUnread(Rewriter& rewriter, ValueId value) {
  while (rewriter.readers(value).empty()) {
    const int index = rewriter.producer(value);
    value = rewriter.node(index).inputs[0];
    rewriter.Erase(index);
  }
}

// It looks at no size, so that ranks with empty shares keep the others' order of collectives.
void AbsorbSums(Rewriter& rewriter, int index) {
  Graph& graph = rewriter.graph();
  Node product = rewriter.node(index);
  ops::MatMulAttrs& attrs = product.attrs.As<ops::MatMulAttrs>();
  const TensorType result = graph.type(product.outputs[0]);
  if (product.origin.role != Role::kBackward || product.inputs.size() != 2 || product.outputs.size() != 1 ||
      attrs.epilogue.relu || attrs.epilogue.gelu || result.rank() != 2 || result.dtype != DType::kF32 ||
      !attrs.transposes.a || attrs.transposes.b) {
    return;
  }
  for (const int64_t operand : {0, 1}) {
    ValueId source = product.inputs[operand];
    while (rewriter.producer(source) >= 0 && PassesOn(graph, rewriter.node(rewriter.producer(source))))
      source = rewriter.node(rewriter.producer(source)).inputs[0];
    const int64_t columns = result.shape[operand];
    const std::optional<int> sum = FindRowSum(rewriter, source, columns);
    if (!sum) continue;
    const Node reduction = rewriter.node(*sum);
    // Other ranks need the same bits, and their products may have other shapes and kernels.
    if (reduction.attrs.As<ops::ReduceAttrs>().replicated) continue;
    // An operand that is made later may depend on the sum.
    if (rewriter.producer(product.inputs[1 - operand]) > *sum ||
        !RunTogether(reduction.origin, product.origin))
      continue;
    const ValueId viewed = rewriter.Insert(index, product.origin.rate, [&] {
      product.outputs.push_back(graph.NewValue({DType::kF32, {columns}}));
      return graph.Add(ops::kReshape, {product.outputs[1]},
                       ops::ReshapeAttrs{graph.shape(reduction.outputs[0])});
    });
    attrs.epilogue.sums = operand;
    rewriter.Replace(index, product);
    rewriter.Bypass(*sum, viewed);
    return EraseIfUnread(rewriter, reduction.inputs[0]);
  }
}

constexpr Pattern kBiasPatterns[] = {{&ops::kMatMul, AbsorbSums}};

}  // namespace

void AbsorbBiasGradients(Graph& graph, const Target& target) {
  if (!target.properties().epilogues || !target.properties().library_epilogues) return;
  ApplyPatterns(graph, kBiasPatterns);
}

}  // namespace sluice

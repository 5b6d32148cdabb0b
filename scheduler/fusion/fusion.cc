#include <algorithm>

#include "core/ops/build.h"
#include "scheduler/fusion/layer_patterns.h"
#include "scheduler/fusion/passes.h"
#include "scheduler/rewrite/rewriter.h"

namespace sluice {
namespace {

using ops::Scalars;

// Beyond these a fused kernel runs out of registers, and gains little.
constexpr size_t kMaxInputs = 12;
constexpr size_t kMaxInstructions = 96;
// A kernel over scalars costs only its launch. The sum of the gradients' norms is a long chain of them.
constexpr size_t kScalarAllowance = 5;

bool IsElementwise(const Node& node) { return node.op != nullptr && node.attrs.Has<Expr>(); }

// A constant or a broadcast costs nothing to repeat in each of its readers.
bool IsFree(const Graph& graph, const Node& node) {
  if (node.inputs.empty()) return true;
  return node.attrs.As<Expr>().code.size() == 1 &&
         graph.shape(node.inputs[0]) != graph.shape(node.outputs[0]);
}

bool ShouldInline(const Rewriter& rewriter, ValueId value, int index) {
  if (rewriter.producer(value) < 0) return false;
  const Graph& graph = rewriter.graph();
  const Node& producer = rewriter.node(rewriter.producer(value));
  const Node& reader = rewriter.node(index);
  // A narrow integer wraps only when it is stored.
  const DType dtype = graph.type(value).dtype;
  if (dtype == DType::kU8 || dtype == DType::kI32) return false;
  const size_t allowance = graph.info(reader.outputs[0]).type.size() == 1 ? kScalarAllowance : 1;
  if (!IsElementwise(producer) || producer.outputs.size() != 1 ||
      producer.inputs.size() + reader.inputs.size() > allowance * kMaxInputs + 1 ||
      producer.attrs.As<Expr>().code.size() + reader.attrs.As<Expr>().code.size() >
          allowance * kMaxInstructions) {
    return false;
  }
  // Across roles or micro-batches the producer's inputs would stay alive in place of its one output.
  return IsFree(graph, producer) ||
         (rewriter.SoleReader(value) == index && graph.shape(value) == graph.shape(reader.outputs[0]) &&
          RunTogether(producer.origin, reader.origin));
}

void Inline(Rewriter& rewriter, ValueId value, int index) {
  Graph& graph = rewriter.graph();
  const int source = rewriter.producer(value);
  const Node producer = rewriter.node(source);
  Node reader = rewriter.node(index);
  ValueIds inputs = reader.inputs;
  inputs.insert(inputs.end(), producer.inputs.begin(), producer.inputs.end());
  ops::Traced fused = ops::Trace(graph, inputs, [&](ExprBuilder& builder, const Scalars& x) {
    const auto boundary = x.begin() + std::ssize(reader.inputs);
    const Scalar inlined = ops::ResultsOf(builder, producer, {boundary, x.end()})[0];
    Scalars operands(x.begin(), boundary);
    for (size_t i = 0; i < operands.size(); ++i) {
      if (reader.inputs[i] == value) operands[i] = inlined;
    }
    return ops::ResultsOf(builder, reader, operands);
  });
  reader.inputs = std::move(fused.inputs);
  reader.attrs.As<Expr>() = std::move(fused.expr);
  rewriter.Replace(index, std::move(reader));
  if (rewriter.readers(value).empty()) rewriter.Erase(source);
}

void FuseElementwise(Rewriter& rewriter, int index) {
  while (IsElementwise(rewriter.node(index))) {
    const ValueIds& inputs = rewriter.node(index).inputs;
    const auto input =
        std::ranges::find_if(inputs, [&](ValueId value) { return ShouldInline(rewriter, value, index); });
    if (input == inputs.end()) return;
    Inline(rewriter, *input, index);
  }
}

}  // namespace

void Fuse(Graph& graph) {
  Rewriter rewriter(graph);
  const auto count = static_cast<int>(graph.nodes.size());
  // Patterns first, while each elementwise node is still one recognisable op.
  ApplyLayerPatterns(rewriter);
  for (int index = 0; index < count; ++index) FuseElementwise(rewriter, index);
  rewriter.Finish();
}

}  // namespace sluice

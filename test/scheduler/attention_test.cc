// What the passes make of attention over one fused projection, and what its builder refuses.
#include "core/ops/attention.h"

#include <cmath>

#include "core/ops/ops.h"
#include "scheduler/lowering/passes.h"
#include "scheduler/rewrite/passes.h"
#include "scheduler/training/passes.h"
#include "test/scheduler/small_graph.h"

namespace sluice::test {
namespace {

class AttentionGraph : public SmallGraph {
 protected:
  // The sum of new inputs, each padded to [6,6] from a box of rows and columns.
  ValueId SumOfPads(const std::vector<std::pair<Shape, Shape>>& boxes) {
    ValueId sum = kNoValue;
    for (const auto& [starts, shape] : boxes) {
      const ValueId pad = ops::Pad(graph_, Input(shape), starts, {6, 6});
      sum = sum == kNoValue ? pad : Map(ScalarOp::kAdd, {sum, pad});
    }
    return sum;
  }
};

TEST_F(AttentionGraph, JoinsPadsThatFillAnAxis) {
  const ValueId parts = SumOfPads({{{0, 4}, {6, 2}}, {{0, 0}, {6, 1}}, {{0, 1}, {6, 3}}});
  Output(Map(ScalarOp::kAdd, {Input({6, 6}), parts}));
  RecognizeGradientPatterns(graph_);
  ASSERT_EQ(Ops(), "concat elementwise");
  const auto input = [&](size_t i) { return graph_.inputs[i].value; };
  EXPECT_EQ(graph_.nodes[0].inputs, (ValueIds{input(1), input(2), input(0)}));
  EXPECT_EQ(graph_.nodes[0].attrs.As<ops::Along>().axis, 1);
  EXPECT_EQ(graph_.nodes[1].inputs, (ValueIds{graph_.nodes[0].outputs[0], input(3)}));
}

TEST_F(AttentionGraph, LeavesPadsWithGapsOrOverlaps) {
  Output(SumOfPads({{{0, 0}, {6, 2}}, {{0, 2}, {6, 3}}}));
  Output(SumOfPads({{{0, 0}, {6, 4}}, {{0, 3}, {6, 2}}}));
  Output(SumOfPads({{{0, 0}, {6, 3}}, {{0, 3}, {5, 3}}}));
  Output(SumOfPads({{{0, 0}, {6, 6}}, {{0, 0}, {6, 6}}}));
  const std::string before = Ops();
  RecognizeGradientPatterns(graph_);
  EXPECT_EQ(Ops(), before);
}

TEST_F(AttentionGraph, NeedsNoLayoutCopyInEitherDirection) {
  for (const auto& [samples, heads] : {std::pair<int64_t, int64_t>{2, 3}, {1, 3}, {2, 1}}) {
    graph_ = {};
    const int64_t width = heads * 4;
    const ValueId fused = ops::MatMulRows(graph_, Input({samples, 5, 7}), Weight({7, 3 * width}), false);
    ValueIds parts;
    for (int64_t i = 0; i < 3; ++i) {
      const ValueId part = ops::Slice(graph_, fused, {0, 0, i * width}, {samples, 5, width});
      parts.push_back(
          ops::Transpose(graph_, ops::Reshape(graph_, part, {samples, 5, heads, 4}), {0, 2, 1, 3}));
    }
    const ValueId y = ops::Attention(graph_, parts[0], parts[1], parts[2], {.causal = true});
    const ValueId joined =
        ops::Reshape(graph_, ops::Transpose(graph_, y, {0, 2, 1, 3}), {samples * 5, width});
    Output(ops::SumAll(graph_, ops::MatMul(graph_, joined, Weight({width, 2}))));
    Output(Autodiff(graph_, {.loss = "y0"}, {})[0].gradient);
    RecognizeGradientPatterns(graph_);
    VariableLayouts layouts;
    AssignLayouts(graph_, target_, layouts);
    // The elementwise nodes make the gradient of the sum.
    EXPECT_EQ(Ops(),
              "matmul slice slice slice attention matmul reduce_sum elementwise elementwise matmul "
              "attention_grad concat matmul");
  }
}

TEST_F(AttentionGraph, SaysWhatIsWrong) {
  const ValueId q = Input({2, 3, 5, 4});
  const ValueId narrow = Input({2, 3, 5, 2});
  const ValueId two_heads = Input({2, 2, 5, 4});
  const ValueId ids = graph_.AddInput("ids", {DType::kI32, {2, 5}});
  const ValueId flat = Input({2, 3});
  const ValueId half = graph_.AddInput("half", {DType::kF16, {2, 3, 5, 4}});
  const ValueId integers = graph_.AddInput("integers", {DType::kI64, {2, 3, 5, 4}});
  const auto error = [&](const ValueIds& operands, const ops::AttentionOptions& options = {}) {
    Graph graph = graph_;
    EXPECT_EQ(ops::Attention(graph, operands[0], operands[1], operands[2], options), kNoValue);
    EXPECT_EQ(ops::Attention(graph, kNoValue, kNoValue, kNoValue, {}), kNoValue);
    return std::string(graph.status().message());
  };
  EXPECT_EQ(error({q, narrow, narrow}),
            "Attention query f32[2,3,5,4], key f32[2,3,5,2] and value f32[2,3,5,2] must be "
            "[batch,heads,queries,size], and twice [batch,key heads,keys,size]");
  for (const ValueIds& operands : {ValueIds{q, q, narrow}, {flat, q, q}, {q, flat, flat}})
    EXPECT_TRUE(error(operands).ends_with("twice [batch,key heads,keys,size]"));
  EXPECT_TRUE(error({q, q, half}).ends_with("value f16[2,3,5,4] must have one type"));
  EXPECT_EQ(error({integers, q, q}), "Attention query is i64[2,3,5,4], but must be f32, f16 or bf16");
  EXPECT_EQ(error({q, q, q}, {.scale = 1e39}), "Attention scale is 1e+39, but must be a finite f32");
  EXPECT_EQ(error({q, q, q}, {.dropout = 1.5}), "Attention dropout is 1.5, but must be from 0 to 1");
  EXPECT_EQ(error({q, q, q}, {.dropout = NAN}), "Attention dropout is nan, but must be from 0 to 1");
  EXPECT_TRUE(error({q, two_heads, two_heads})
                  .ends_with("must have the same number of query heads for each key head"));
  EXPECT_EQ(error({q, q, q}, {.causal = true, .window = 0}), "Attention window is 0, but must be at least 1");
  EXPECT_EQ(error({q, q, q}, {.window = 2}), "Attention with a window must be causal");
  EXPECT_EQ(error({q, q, q}, {.offsets = ids}), "Attention with offsets must be causal");
  EXPECT_EQ(error({q, q, q}, {.causal = true, .offsets = ids}),
            "Attention offsets are i64[2,5], but must be integers [batch] = [2]");
  EXPECT_EQ(error({q, q, q}, {.key_segments = ids}),
            "Attention has only key_segments, but needs query_segments and key_segments together");
  EXPECT_EQ(error({q, q, q}, {.query_segments = ids, .key_segments = flat}),
            "Attention key_segments are f32[2,3], but must be integers [batch,keys] = [2,5]");
}

}  // namespace
}  // namespace sluice::test

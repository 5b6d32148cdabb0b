// The passes for a Target whose products are those of NVIDIA's libraries.
#include "core/ops/attention.h"
#include "core/ops/ops.h"
#include "core/plan/plan.h"
#include "test/scheduler/small_graph.h"

namespace sluice::test {
namespace {

using enum ScalarOp;

class LibraryTarget : public Target {
 public:
  const Properties& properties() const override { return properties_; }
  bool HasKernel(const KernelSpec& /*spec*/) const override { return true; }
  int64_t WorkspaceBytes(const KernelSpec& /*spec*/) const override { return 0; }

 private:
  Properties properties_{
      .name = "library",
      .conv_weight_layout = Layout::ChannelsLast(4),
      .epilogues = true,
      .library_epilogues = true,
      .results_vary = true,
      .row_alignment = 16,
      .rates = {.half_flops_per_second = 500e12, .bytes_per_second = 2.5e12, .kernel_seconds = 4e-6}};
};

class Libraries : public SmallGraph {
 protected:
  Libraries() { options_.target = &library_; }

  ValueId Linear(ValueId x, int64_t features) {
    const ValueId product = ops::MatMulRows(graph_, x, Weight({features, graph_.shape(x).back()}), true);
    return Map(kAdd, {product, Weight({features})});
  }
  void Train(ValueId y) {
    Output(ops::SumAll(graph_, Map(kMul, {y, y})));
    options_.training = Descent(/*moments=*/0);
  }

  std::vector<KernelSpec> Step(std::string_view op, int ranks = 1) {
    std::vector<KernelSpec> specs;
    const Plan plan = Compile(ranks);
    for (const plan::Actor& actor : plan.step().actors()) {
      for (const plan::Instruction& instruction : actor.instructions()) {
        if (instruction.kind() == plan::Instruction::KERNEL && instruction.op() == op)
          specs.push_back(SpecOf(instruction));
      }
    }
    return specs;
  }

  LibraryTarget library_;
};

TEST_F(Libraries, OnlyProductsThatRanksReplicateMustRepeat) {
  const ValueId of_weights = ops::MatMul(graph_, Weight({3, 5}), Weight({5, 3}));
  Train(ops::MatMul(graph_, Input({64, 3}), of_weights));
  const auto repeatable = [&](int ranks) {
    std::vector<bool> marks;
    for (const KernelSpec& spec : Step("matmul", ranks))
      marks.push_back(spec.attrs.As<ops::Rounding>().repeatable);
    marks.resize(2);  // The forward pass.
    return marks;
  };
  EXPECT_EQ(repeatable(1), (std::vector{false, false}));
  EXPECT_EQ(repeatable(2), (std::vector{true, false}));
  options_.deterministic = true;
  EXPECT_EQ(repeatable(1), (std::vector{true, true}));
  options_.target = &target_;
  EXPECT_EQ(repeatable(2), (std::vector{false, false}));
}

TEST_F(Libraries, AttentionDrawsLocallyOnlyIfItsGradientHasTheSameShare) {
  const Shape shape{4, 2, 3, 8};
  const auto attend = [&](ValueId x, uint64_t key) {
    return ops::Attention(graph_, x, x, x, {.dropout = 0.5, .key = key});
  };
  // Each rank computes all of the first, but has only its samples' part of the result's gradient.
  Train(attend(Map(kMul, {attend(Weight(shape), 1), Input(shape)}), 2));
  const auto local_keys = [&](int ranks) {
    std::vector<uint64_t> keys;
    for (const std::string_view op : {"attention", "attention_grad"}) {
      for (const KernelSpec& spec : Step(op, ranks)) {
        if (const auto& attrs = spec.attrs.As<ops::AttentionAttrs>(); attrs.local_draws)
          keys.push_back(attrs.key);
      }
    }
    return keys;
  };
  EXPECT_EQ(local_keys(1), (std::vector<uint64_t>{1, 2, 2, 1}));
  EXPECT_EQ(local_keys(2), (std::vector<uint64_t>{2, 2}));
  options_.target = &target_;
  EXPECT_TRUE(local_keys(1).empty());
}

TEST_F(Libraries, AWeightsGradientGivesThatOfItsBias) {
  Train(Linear(Input({2, 3, 4}), 5));
  const std::vector<KernelSpec> products = Step("matmul");
  ASSERT_EQ(products.size(), 2);
  EXPECT_EQ(products[1].attrs.As<ops::Epilogue>().sums, 0);
  EXPECT_EQ(products[1].outputs[1], (TensorType{DType::kF32, {5}}));
  EXPECT_EQ(Step("reduce_sum").size(), 1);  // The loss.
}

TEST_F(Libraries, OnlyTheTanhFormOfGeluIsAnEpilogueAndNotInTrueF32) {
  for (const bool approximate : {true, false})
    Output(Linear(ops::Map(graph_, {Linear(Input({2, 3, 8}), 8)},
                           [&](const ops::Scalars& x) { return ops::Gelu(x[0], approximate); }),
                  2));
  const auto gelus = [&] {
    return std::ranges::count_if(Step("matmul"), [](const KernelSpec& spec) {
      return spec.attrs.As<ops::Epilogue>().gelu && spec.outputs.size() == 1;
    });
  };
  EXPECT_EQ(gelus(), 0);
  options_.precision = Precision::kBf16;
  EXPECT_EQ(gelus(), 1);
}

TEST_F(Libraries, ALargeProductWithOddRowsIsPaddedWithItsEpilogue) {
  Train(Linear(Linear(Input({8191, 4096}), 4096), 30001));
  EXPECT_EQ(Step("pad").size(), 0);
  options_.precision = Precision::kBf16;
  for (const KernelSpec& product : Step("matmul")) {
    for (const TensorType& input : product.inputs) EXPECT_EQ(input.shape.back() % 8, 0) << ToString(product);
    for (const TensorType& output : product.outputs)
      EXPECT_EQ(output.shape.back() % 8, 0) << ToString(product);
  }
  // The weight in each pass, the bias, and dy once.
  EXPECT_EQ(Step("pad").size(), 4);
  // y, and the gradients of the weight and the bias.
  EXPECT_EQ(Step("slice").size(), 3);
}

TEST_F(Libraries, ASmallProductIsNotWorthPadding) {
  Train(Linear(Input({64, 100}), 10));
  options_.precision = Precision::kBf16;
  EXPECT_EQ(Step("pad").size(), 0);
}

}  // namespace
}  // namespace sluice::test

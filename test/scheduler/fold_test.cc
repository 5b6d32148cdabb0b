// What the passes for inference make of small graphs. test/job/folding checks the values.
#include <algorithm>

#include "core/ops/ops.h"
#include "scheduler/rewrite/passes.h"
#include "test/scheduler/small_graph.h"

namespace sluice::test {
namespace {

using enum ScalarOp;

// Offers epilogues, and packs the weights of any product.
class EagerTarget : public Target {
 public:
  const Properties& properties() const override { return properties_; }
  bool HasKernel(const KernelSpec& /*spec*/) const override { return true; }
  int64_t WorkspaceBytes(const KernelSpec& /*spec*/) const override { return 0; }
  std::optional<Attrs> WeightPacking(const KernelSpec& spec) const override {
    if (spec.op->flops == nullptr || spec.op == &ops::kConvGradWeight) return std::nullopt;
    return ops::PackAttrs{{spec.inputs[1].size()}};
  }

 private:
  Properties properties_{.name = "eager", .conv_weight_layout = Layout({2, 3, 1, 0}), .epilogues = true};
};

class Folding : public SmallGraph {
 protected:
  Folding() { options_.target = &eager_; }

  ValueId Norm(ValueId x) {
    ValueIds vectors;
    for (int i = 0; i < 4; ++i) vectors.push_back(Weight({graph_.shape(x)[1]}));
    return ops::Normalize(graph_, x, vectors[0], vectors[1], vectors[2], vectors[3], 1e-5);
  }
  ValueId Conv(ValueId x) { return ops::Conv(graph_, x, Weight({4, 4, 1, 1}), {}); }
  // In the layout that a convolution reads.
  ValueId Image() { return ops::Transpose(graph_, Input({2, 3, 5, 4}), {0, 3, 1, 2}); }
  void OutputImage(ValueId y) { Output(ops::Transpose(graph_, y, {0, 2, 3, 1})); }

  // The kernels of a cycle. A product has "+" for each term that it adds, "r" for ReLU and "p" if packed.
  static std::string Kernels(const plan::Cycle& cycle) {
    std::vector<std::string> names;
    for (const plan::Actor& actor : cycle.actors()) {
      for (const plan::Instruction& instruction : actor.instructions()) {
        if (instruction.kind() != plan::Instruction::KERNEL) continue;
        const KernelSpec spec = SpecOf(instruction);
        std::string& name = names.emplace_back(spec.op->name);
        if (spec.op->flops == nullptr) continue;
        absl::StrAppend(&name, ":", std::string(spec.inputs.size() - 2, '+'),
                        spec.attrs.As<ops::Epilogue>().relu ? "r" : "",
                        spec.attrs.As<ops::Packing>().weight_shape ? "p" : "");
      }
    }
    return absl::StrJoin(names, " ");
  }
  std::string Step() { return Kernels(Compile(1).step()); }

  EagerTarget eager_;
};

TEST_F(Folding, LeavesOnlyConvolutionsOfAResidualBlock) {
  const ValueId x = Image();
  const ValueId y = Norm(Conv(Map(kRelu, {Norm(Conv(x))})));
  OutputImage(Map(kRelu, {Map(kAdd, {y, Norm(Conv(x))})}));
  EXPECT_EQ(Step(), "conv:+rp conv:+p conv:++rp");
  options_.disabled_passes = {"fold"};
  EXPECT_EQ(Kernels(Compile(1).once()), "");
  EXPECT_EQ(Step().find('+'), std::string::npos);
  options_ = {.target = &target_};
  EXPECT_EQ(Step(), "conv: elementwise conv: conv: elementwise") << "a Target may decline both";
}

TEST_F(Folding, FollowsChannelsThroughViews) {
  const ValueId x = Input({2, 5, 4});
  ValueId y = Map(kAdd, {ops::MatMulRows(graph_, x, Weight({4, 4}), true), Weight({4})});
  y = ops::Transpose(graph_, Norm(ops::Transpose(graph_, y, {0, 2, 1})), {0, 2, 1});
  Output(Map(kRelu, {Map(kAdd, {x, y})}));
  EXPECT_EQ(Step(), "matmul:++rp");
}

TEST_F(Folding, TakesBatchNormIntoAGroupedTransposedConvolution) {
  const ops::ConvGeometry geometry{{2, 2}, {0, 0}, {0, 0}, {1, 1}, 2};
  OutputImage(Norm(ops::TransposedConvolution(graph_, Image(), Weight({4, 3, 2, 2}), Weight({6}), geometry)));
  EXPECT_EQ(Step(), "conv_grad_input:+p");
}

TEST_F(Folding, LeavesWhatIsNotAffineInEachChannel) {
  const ValueId x = Image();
  OutputImage(Map(kMul, {Conv(x), Weight({5})}));
  OutputImage(Map(kDiv, {Weight({4, 1, 1}), Conv(x)}));
  OutputImage(Map(kMul, {Conv(x), Input({1, 4, 1, 1})}));
  EXPECT_EQ(Step(), "conv:p elementwise conv:p elementwise conv:p elementwise");
}

TEST_F(Folding, NeverTouchesATrainedWeightButGivesItAnEpilogue) {
  const ValueId frozen = Map(kRelu, {Norm(Conv(Image()))});
  const ValueId scaled = Map(kMul, {Conv(frozen), Weight({4, 1, 1})});
  const ValueId biased = Conv(scaled);
  Output(ops::SumAll(graph_, Map(kRelu, {Map(kAdd, {biased, Weight({4, 1, 1})})})));
  options_.training = Descent(/*moments=*/0);
  options_.training->frozen = {"w[0-46]"};
  EXPECT_NE(Step().find("conv:+rp conv: elementwise conv:+r reduce_sum"), std::string::npos) << Step();
}

TEST_F(Folding, AddsTheGradientsOfTwoPathsInTheLaterProduct) {
  const ValueId x = Conv(Image());
  Output(ops::SumAll(graph_, Map(kExp, {Map(kMul, {Conv(x), Conv(x)})})));
  options_.training = Descent(/*moments=*/0);
  const std::string step = Step();
  const size_t plain = step.find("conv_grad_input: ");
  const size_t adding = step.find("conv_grad_input:++ ");
  EXPECT_LT(plain, adding) << step;
  EXPECT_NE(adding, std::string::npos) << step;
}

TEST_F(Folding, KeepsOneCopyOfWeightsThatAreUsedManyTimes) {
  const ValueId weight = Weight({64, 64});
  const ValueId scale = Weight({64});
  ValueId x = Input({2, 64});
  for (int i = 0; i < 5; ++i) x = Map(kRelu, {Map(kMul, {ops::MatMul(graph_, x, weight), scale})});
  Output(x);
  const std::string once = Kernels(Compile(1).once());
  EXPECT_NE(once.find("pack"), std::string::npos);
  EXPECT_EQ(once.find("pack"), once.rfind("pack"));
}

TEST_F(Folding, BoundsGrowthOverAChain) {
  const ValueId scalar = Weight({1});
  ValueId growing = scalar;
  for (int64_t size = 1 << 17; size < 1 << 23; size += 1 << 17)
    growing = ops::Pad(graph_, Map(kExp, {growing}), {0}, {size});
  ValueId doubling = scalar;
  for (int i = 0; i < 24; ++i) doubling = ops::Concat(graph_, {doubling, Map(kNeg, {doubling})}, 0);
  const ValueId expanded = Map(kExp, {ops::BroadcastTo(graph_, scalar, {32768, 32768})});
  for (const ValueId value : {growing, doubling, expanded}) Output(ops::SumAll(graph_, value));
  Fold(graph_);
  int64_t largest = 0;
  for (const Node& node : graph_.nodes) {
    if (node.origin.rate == Rate::kOnce) largest = std::max(largest, graph_.type(node.outputs[0]).bytes());
  }
  EXPECT_EQ(largest, 1 << 20);
}

TEST_F(Folding, PoolsWithoutTheChoiceUnlessAGradientReadsIt) {
  Output(ops::MaxPool(graph_, Image(), {2, 2}, {}));
  ops::MaxPool(graph_, Image(), {2, 2}, {});
  Output(graph_.nodes.back().outputs[1]);
  Fuse(graph_);
  EXPECT_EQ(Ops(), "max_pool max_pool");
  EXPECT_EQ(graph_.nodes[1].outputs.size(), 1);
  EXPECT_EQ(graph_.nodes[3].outputs.size(), 2);
}

TEST_F(Folding, MergesAndCancelsViews) {
  const ValueId x = Input({2, 3, 4});
  const ValueId turned = ops::Transpose(graph_, x, {1, 2, 0});
  Output(ops::Transpose(graph_, turned, {2, 0, 1}));
  Output(ops::Reshape(graph_, ops::Reshape(graph_, x, {24}), {2, 3, 4}));
  Output(ops::Transpose(graph_, turned, {1, 0, 2}));
  const ValueId rows = ops::Reshape(graph_, ops::Reshape(graph_, x, {24}), {6, 4});
  Output(ops::MatMul(graph_, rows, ops::Transpose(graph_, Weight({5, 4}), {1, 0})));
  RecognizePatterns(graph_);
  EXPECT_EQ(Ops(), "matmul");
  EXPECT_EQ(graph_.outputs[0].value, x);
  EXPECT_EQ(graph_.outputs[1].value, x);
  ASSERT_EQ(graph_.nodes.size(), 3);
  EXPECT_EQ(graph_.nodes[0].attrs.As<ops::TransposeAttrs>().order, (Shape{2, 1, 0}));
  EXPECT_TRUE(graph_.nodes[2].attrs.As<ops::Transposes>().b);
}

}  // namespace
}  // namespace sluice::test

// What mixed precision stores in 16 bits, and what its casts cost.
#include "scheduler/rewrite/precision.h"
#include "scheduler/check/verify.h"
#include "scheduler/fusion/passes.h"
#include "scheduler/training/passes.h"

#include "absl/strings/str_cat.h"
#include "core/ops/collectives.h"
#include "core/ops/ops.h"
#include "test/scheduler/small_graph.h"

namespace sluice::test {
namespace {

using enum DType;
using enum ScalarOp;

class PrecisionPass : public SmallGraph {
 protected:
  PrecisionPass() { options_.precision = Precision::kBf16; }

  ValueId Product(ValueId x) { return ops::MatMul(graph_, x, Weight({4, 4})); }
  ValueId Layer(ValueId x) { return Map(kAdd, {Product(x), Weight({4})}); }

  // The types in which these are stored after the pass.
  std::vector<DType> Lower(const ValueIds& values = {}) {
    LowerPrecision(graph_, options_);
    EXPECT_EQ(Verify(graph_), absl::OkStatus());
    std::vector<DType> types;
    for (const ValueId value : values) types.push_back(graph_.type(value).dtype);
    return types;
  }
};

TEST_F(PrecisionPass, NarrowsABranchButNotTheResidualStream) {
  const ValueId x = Input({6, 4});
  const ValueId biased = Layer(x);
  const ValueId activated = Map(kTanh, {biased});
  const ValueId stream = Map(kAdd, {x, Layer(activated)});
  const ValueId positioned = Map(kAdd, {Product(stream), Weight({6, 4})});
  Output(Product(positioned));
  EXPECT_EQ(Lower({biased, activated, stream, positioned}), (std::vector{kBF16, kBF16, kF32, kF32}));
  EXPECT_EQ(graph_.type(graph_.outputs[0].value).dtype, kF32);
}

TEST_F(PrecisionPass, KeepsExponentialsAndWhatIsReducedInF32) {
  const ValueId logits = Product(Input({6, 4}));
  const ValueId shifted = Map(kSub, {logits, ops::DetachedMax(graph_, logits, 1)});
  const ValueId exponential = Map(kExp, {logits});
  const ValueId square = Map(kMul, {logits, logits});
  Output(Product(shifted));
  Output(Product(exponential));
  Output(ops::SumAll(graph_, ops::Reshape(graph_, square, {24})));
  EXPECT_EQ(Lower({logits, shifted, exponential, square}), (std::vector{kBF16, kF32, kF32, kF32}));
}

TEST_F(PrecisionPass, LeavesAProductOfWeightsAlone) {
  const ValueId merged = Product(Weight({4, 4}));
  const ValueId y = ops::MatMul(graph_, Input({6, 4}), merged);
  Output(y);
  EXPECT_EQ(Lower({merged, y}), (std::vector{kF32, kBF16}));
}

TEST_F(PrecisionPass, KeepsWhatComesFromIntegersInF32) {
  const auto floats = [&](const std::string& name, DType dtype) {
    return ops::Convert(graph_, graph_.AddInput(name, {dtype, {6, 4}}), kF32);
  };
  const ValueId angles = Product(Map(kNeg, {floats("positions", kI64)}));
  const ValueId counts = Product(ops::CumSum(graph_, floats("padding", kBool), 1));
  const ValueId stored = graph_.AddConstant(Tensor::Of<float>({4, 1}, {0, 1, 256, 257}));
  const ValueId expectation = ops::MatMul(graph_, Product(Input({6, 4})), stored);
  const ValueId ramp = ops::Convert(graph_, ops::Iota(graph_, {4}, 0), kF32);
  const ValueId biased = Map(kAdd, {Product(Input({6, 4})), ramp});
  const ValueId next = Product(angles);
  const ValueId pixels = Product(Map(kMul, {floats("pixels", kU8), ramp}));
  const ValueId masked = Product(floats("mask", kBool));
  for (const ValueId value : {counts, expectation, Product(biased), next, pixels, masked}) Output(value);
  EXPECT_EQ(Lower({angles, counts, expectation, biased}), (std::vector{kF32, kF32, kF32, kF32}));
  EXPECT_EQ(graph_.type(next).dtype, kBF16);
  EXPECT_EQ(graph_.type(pixels).dtype, kBF16);
  EXPECT_EQ(graph_.type(masked).dtype, kBF16);
}

TEST_F(PrecisionPass, CastsEachValueOnceWhereItsReaderIs) {
  const ValueId x = Input({4, 4});
  graph_.origin = {.scope = "layer", .stage = 3};
  const ValueId pinned = ops::Pin(graph_, ops::MatMul(graph_, x, x), {kDataAxis, Placement::Split(0)});
  Output(ops::MatMul(graph_, graph_.Add(ops::kOnStage, {pinned}, ops::StageAttrs{3}), x));
  Lower();
  EXPECT_EQ(Ops(), "elementwise matmul pin on_stage matmul elementwise");
  for (const Node& node : graph_.nodes)
    EXPECT_EQ(absl::StrCat(node.origin.scope, node.origin.stage), "layer3");
}

// What is left is the casts of the input and of the three weights, and one pass between products.
TEST_F(PrecisionPass, LeavesCastsThatFuse) {
  const ValueId x = Input({6, 4});
  Output(Layer(Map(kAdd, {x, Layer(Map(kRelu, {Layer(x)}))})));
  Lower();
  Fuse(graph_);
  EXPECT_EQ(Ops(),
            "elementwise elementwise matmul elementwise elementwise matmul elementwise elementwise matmul "
            "elementwise");
}

TEST_F(PrecisionPass, LetsProductsWriteWeightGradientsInF32) {
  TrainChain(3, 4);
  Lower();
  const std::vector<ParameterGradient> gradients = Autodiff(graph_, *options_.training, options_.precision);
  ASSERT_EQ(gradients.size(), 3);
  for (const ParameterGradient& each : gradients) {
    const Node& maker = graph_.nodes[graph_.Producers()[each.gradient]];
    EXPECT_EQ(maker.op, &ops::kMatMul);
    EXPECT_EQ(graph_.type(maker.inputs[0]).dtype, kBF16);
    EXPECT_EQ(graph_.type(each.gradient).dtype, kF32);
  }
}

TEST_F(PrecisionPass, SaysWhatATargetLacks) {
  EXPECT_EQ(PrecisionNotice(Precision::kF32, target_), "");
  EXPECT_TRUE(
      PrecisionNotice(Precision::kBf16, target_).starts_with("precision bf16 runs, but will be slow"));
  EXPECT_TRUE(PrecisionNotice(Precision::kF16, target_).starts_with("precision f16 runs, but will be slow"));
}

}  // namespace
}  // namespace sluice::test

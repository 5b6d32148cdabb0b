#include <algorithm>
#include <limits>

#include "core/ops/composed.h"
#include "core/ops/norm.h"
#include "core/ops/ops.h"
#include "scheduler/lowering/passes.h"
#include "scheduler/rewrite/passes.h"
#include "test/scheduler/small_graph.h"

namespace sluice::test {
namespace {

using Passes = SmallGraph;
using enum ScalarOp;

int Count(const Plan& plan, std::string_view op) {
  int count = 0;
  for (const plan::Actor& actor : plan.step().actors())
    count += static_cast<int>(std::ranges::count(actor.instructions(), op, &plan::Instruction::op));
  return count;
}

TEST_F(Passes, VerifierFindsBrokenGraphs) {
  Output(Map(kExp, {Map(kNeg, {Input({4})})}));
  const auto broken = [&](const std::function<void(Graph&)>& damage) {
    Graph copy = graph_;
    damage(copy);
    return std::string(Verify(copy).message());
  };
  EXPECT_EQ(broken([](Graph&) {}), "");
  EXPECT_TRUE(
      broken([](Graph& g) { std::swap(g.nodes[0], g.nodes[1]); }).ends_with("is read before it is made"));
  EXPECT_TRUE(broken([](Graph& g) { g.nodes.push_back(g.nodes[0]); }).ends_with("is made twice"));
  EXPECT_TRUE(
      broken([](Graph& g) { g.nodes[0].origin.rate = Rate::kOnce; }).ends_with("changes with each step"));
  EXPECT_NE(broken([](Graph& g) { g.info(g.outputs[0].value).type.shape = {5}; }).find("shape rule"),
            std::string::npos);
  EXPECT_TRUE(broken([](Graph& g) { g.nodes.pop_back(); }).starts_with("nothing makes"));
}

TEST_F(Passes, SimplifyMergesTwinsAndDropsCopiesAndDeadCode) {
  const ValueId x = Input({4, 4});
  ops::SumAll(graph_, x);
  Output(ops::MatMul(graph_, Map(kExp, {x}), Map(kExp, {ops::Copy(graph_, x, Layout())})));
  Simplify(graph_);
  EXPECT_EQ(Ops(), "elementwise matmul");
}

TEST_F(Passes, SimplifyKeepsDifferentDrawsApart) {
  Output(ops::MatMul(graph_, ops::Random(graph_, {4, 4}, 1, true), ops::Random(graph_, {4, 4}, 2, true)));
  Simplify(graph_);
  EXPECT_EQ(Ops(), "random random matmul");
}

TEST_F(Passes, PatternsJoinReluAndItsSquare) {
  const auto relu = [&] { return Map(kRelu, {Input({4})}); };
  const auto power = [&](ValueId x, double exponent) {
    return ops::Map(graph_, {x},
                    [&](const ops::Scalars& v) { return Apply(kPow, v[0], v[0].Like(exponent)); });
  };
  const ValueId multiplied = relu();
  Output(Map(kMul, {multiplied, multiplied}));
  Output(power(relu(), 2));
  RecognizePatterns(graph_);
  EXPECT_EQ(Ops(), "elementwise elementwise");
  EXPECT_EQ(ToString(graph_.nodes[1].attrs.As<Expr>()), "{t1=relu(x0) t2=mul(t1,t1) t2}");

  const ValueId shared = relu();
  Output(shared);
  Output(power(shared, 2));
  Output(power(relu(), 3));
  RecognizePatterns(graph_);
  EXPECT_EQ(graph_.nodes.size(), 2 + 4);
}

TEST_F(Passes, FoldTakesWhatNoStepChangesUnlessItGrows) {
  const ValueId frozen = Map(kExp, {Weight({1})});
  const ValueId trained = Map(kExp, {Weight({1})});
  graph_.variables[1].updated = trained;
  Output(Map(kNeg, {frozen}));
  Output(Map(kAdd, {frozen, Input({4})}));
  Output(ops::BroadcastTo(graph_, frozen, {32768, 32768}));
  Fold(graph_);
  std::string rates;
  for (const Node& node : graph_.nodes) rates += node.origin.rate == Rate::kOnce ? "once " : "step ";
  EXPECT_EQ(rates, "once step once step step ");
}

TEST_F(Passes, AutodiffSkipsInputsAndFrozenLayers) {
  TrainChain(3, 4);
  EXPECT_EQ(Count(Compile(1), "matmul"), 3 + 3 + 2);
  options_.training->frozen = {"w[01]"};
  const Plan plan = Compile(1);
  EXPECT_EQ(Count(plan, "matmul"), 3 + 1);
  EXPECT_EQ(std::ranges::count(plan.variables(), true, &plan::Variable::has_after), 3)
      << "w2, its momentum, the step";
}

TEST_F(Passes, OptimizerSaysWhyAnInfiniteRateIsWrong) {
  const Training training = Descent(/*moments=*/0, std::numeric_limits<double>::infinity());
  AddOptimizer(graph_, training, Precision::kF32, {});
  EXPECT_EQ(graph_.status().message(), "optimizer: lr is inf, but must be finite and at least 0");
}

TEST_F(Passes, PlacementSplitsTheBatchAndSumsWhatIsPartial) {
  const ValueId x = Input({7, 4});
  const ValueId y = ops::MatMul(graph_, x, Weight({4, 5}));
  const ValueId gram = ops::MatMul(graph_, y, y, true);
  const ValueId doubled = Map(kAdd, {gram, Map(kNeg, {gram})});
  Output(Map(kRelu, {doubled}));
  Place(graph_, DataMesh(3));
  EXPECT_EQ(ToString(graph_.info(y).sharding), "B,B,S0,B,B,B");
  EXPECT_EQ(ToString(graph_.info(doubled).sharding), "B,B,P,B,B,B") << "linear ops put the sum off";
  EXPECT_EQ(Ops(), "matmul matmul elementwise elementwise reshard elementwise");
  Partition(graph_, DataMesh(3), 2);
  EXPECT_EQ(Ops(), "matmul matmul elementwise elementwise all_reduce elementwise");
  EXPECT_EQ(graph_.shape(graph_.nodes[0].outputs[0]), (Shape{2, 5}));
}

TEST_F(Passes, PlacementMakesOnlyThisRanksShareOfRandomNumbers) {
  const ValueId noise = ops::Random(graph_, {7, 4}, 1, false);
  Output(ops::SumAll(graph_, Map(kAdd, {Input({7, 4}), Map(kExp, {noise})})));
  Place(graph_, DataMesh(2));
  Partition(graph_, DataMesh(2), 1);
  EXPECT_EQ(Ops(), "random elementwise elementwise reduce_sum all_reduce");
  EXPECT_EQ(graph_.nodes[0].attrs.As<ops::RandomAttrs>().starts, (Shape{4, 0}));
  EXPECT_EQ(graph_.shape(graph_.nodes[0].outputs[0]), (Shape{3, 4}));
}

TEST_F(Passes, PartitionSendsWhatOnlyTheBatchDecidesFirst) {
  const ValueId x = Input({8, 4});
  const ValueId y = ops::MatMul(graph_, x, Weight({4, 4}));
  Output(ops::SumAll(graph_, Map(kDiv, {y, ops::SumAll(graph_, x)})));
  AssignStages(graph_, options_, {});
  Place(graph_, DataMesh(2));
  Partition(graph_, DataMesh(2), 0);
  EXPECT_EQ(Ops(), "reduce_sum all_reduce matmul elementwise reduce_sum all_reduce");
}

TEST_F(Passes, LayoutConvertsOnlyAtTheEdges) {
  const ValueId first = ops::Conv(graph_, Input({2, 3, 8, 8}), Weight({4, 3, 3, 3}), {});
  Output(ops::Conv(graph_, Map(kRelu, {first}), Weight({4, 4, 3, 3}), {}));
  VariableLayouts layouts;
  AssignLayouts(graph_, target_, layouts);
  EXPECT_EQ(Ops(), "elementwise conv elementwise conv elementwise");
  EXPECT_EQ(graph_.type(first).layout, Layout::ChannelsLast(4));
  EXPECT_EQ(layouts.at("w1"), target_.properties().conv_weight_layout);
  EXPECT_TRUE(graph_.type(graph_.outputs[0].value).layout.row_major());
}

TEST_F(Passes, LayoutStoresWeightsAsConvolutionsOfOneAndThreeAxesReadThem) {
  for (const size_t axes : {1, 3}) {
    Shape x{2, 4}, w{6, 4};
    x.resize(2 + axes, 5);
    w.resize(2 + axes, 3);
    const Shape ones(axes, 1);
    Output(ops::Convolution(graph_, Input(x), Weight(w), kNoValue, {ones, ones, ones, ones}));
  }
  VariableLayouts layouts;
  AssignLayouts(graph_, target_, layouts);
  const std::vector<int> producers = graph_.Producers();
  for (const Node& node : graph_.nodes) {
    if (node.op != &ops::kConv) continue;
    for (ValueId w = node.inputs[1]; producers[w] >= 0; w = graph_.nodes[producers[w]].inputs[0])
      EXPECT_EQ(graph_.nodes[producers[w]].op->kind, OpKind::kView);
  }
  EXPECT_EQ(layouts.at("w1"), Layout({3, 4, 2, 1, 0}));
}

TEST_F(Passes, LayoutReachesAWeightThroughArithmetic) {
  const ValueId weight = Weight({6, 4, 3, 3});
  const ValueId size = ops::SumAll(graph_, Map(kAbs, {weight}));
  Output(ops::Conv(graph_, Input({2, 4, 5, 5}), Map(kDiv, {weight, size}), {}));
  VariableLayouts layouts;
  AssignLayouts(graph_, target_, layouts);
  EXPECT_EQ(layouts.at("w0"), target_.properties().conv_weight_layout);
}

TEST_F(Passes, PatternsJoinAnActivationUnlessAPartIsUsedElsewhere) {
  const ValueId x = Input({4});
  Output(Map(kMul, {x, Map(kLogistic, {x})}));
  RecognizePatterns(graph_);
  ASSERT_EQ(Ops(), "elementwise");
  EXPECT_EQ(ToString(graph_.nodes[0].attrs.As<Expr>()), "{t1=logistic(x0) t2=mul(x0,t1) t2}");
  const ValueId shared = Map(kTanh, {x});
  Output(shared);
  Output(Map(kMul, {x, shared}));
  RecognizePatterns(graph_);
  EXPECT_EQ(graph_.nodes.size(), 3);
  EXPECT_EQ(graph_.nodes[2].inputs.size(), 2);
}

TEST_F(Passes, PatternsLeaveAnExponentialWhereThePrecisionPassSeesIt) {
  const ValueId x = Input({4});
  Output(Map(kMul, {x, Map(kExp, {x})}));
  RecognizePatterns(graph_);
  EXPECT_EQ(Ops(), "elementwise elementwise");
}

TEST_F(Passes, PatternsMoveAScaleAndAShiftIntoGroupNorm) {
  const ValueId norm = graph_.Add(ops::kGroupNorm, {Input({2, 4, 3, 3}), Weight({4}), Weight({4})},
                                  ops::GroupNormAttrs{2, 1e-5});
  const ValueId viewed = ops::Reshape(graph_, ops::Reshape(graph_, norm, {2, 2, 18}), {2, 4, 3, 3});
  Output(Map(kAdd, {Weight({4, 1, 1}), Map(kMul, {viewed, Weight({4, 1, 1})})}));
  RecognizePatterns(graph_);
  EXPECT_EQ(Ops(), "elementwise elementwise elementwise group_norm");
}

TEST_F(Passes, FusionMergesChainsButNotWhatItWouldRepeat) {
  const ValueId x = Input({4, 4});
  const ValueId shared = Map(kExp, {x});
  const ValueId narrow = Map(kLog, {Input({4})});
  Output(Map(kMul, {Map(kTanh, {Map(kAdd, {shared, narrow})}),
                    Map(kNeg, {ops::Fill(graph_, {4, 4}, DType::kF32, 2)})}));
  Output(ops::SumAll(graph_, shared));
  Fuse(graph_);
  EXPECT_EQ(Ops(), "elementwise elementwise elementwise reduce_sum");
}

TEST_F(Passes, FusionLeavesNoElementwiseKernelInResidualBlocks) {
  const auto layer = [&](ValueId x) {
    const ValueId y = ops::Conv(graph_, x, Weight({4, 4, 1, 1}), {});
    const ValueId gamma = Weight({4});
    return ops::BatchNorm(graph_, y, gamma, Weight({4}), 1e-5, {}).y;
  };
  ValueId x = Map(kRelu, {layer(Input({2, 4, 3, 3}))});
  for (int block = 0; block < 3; ++block) x = Map(kRelu, {Map(kAdd, {layer(Map(kRelu, {layer(x)})), x})});
  Output(ops::SumAll(graph_, ops::Conv(graph_, x, Weight({1, 4, 3, 3}), {})));
  options_.training = Descent(/*moments=*/2);
  const auto on_images = [](const Plan& plan) {
    int count = 0;
    for (const plan::Actor& actor : plan.step().actors()) {
      count +=
          static_cast<int>(std::ranges::count_if(actor.instructions(), [](const plan::Instruction& each) {
            return each.op() == "elementwise" && TypeOf(each.outputs(0)).shape == Shape{2, 4, 3, 3};
          }));
    }
    return count;
  };
  const Plan plan = Compile(1);
  EXPECT_EQ(on_images(plan), 1) << "the input's change of layout";
  EXPECT_LE(Count(plan, "elementwise"), 22 + 5) << "one for each parameter, and a few for scalars";
  options_.disabled_passes = {"fusion"};
  EXPECT_EQ(on_images(Compile(1)), 1 + 2 * (7 + 3));
}

TEST_F(Passes, OrderFreesEachGradientAtOnce) {
  constexpr int64_t kWeightBytes = int64_t{256} * 256 * 4;
  TrainChain(8, 256);
  EXPECT_LT(Compile(1).arena_bytes(), 2 * kWeightBytes);
  options_.disabled_passes = {"order"};
  EXPECT_GT(Compile(1).arena_bytes(), 8 * kWeightBytes);
}

TEST_F(Passes, BucketsAreSentWhileTheBackwardPassGoesOn) {
  TrainChain(15, 256);
  const Plan plan = Compile(2);
  EXPECT_EQ(Count(plan, "all_reduce"), 4);
  // The task after a bucket does not wait for it. After the last one, that is the earlier buckets' updates.
  int overlapped = 0;
  for (int index = 1; index < plan.step().actors_size(); ++index) {
    if (plan.step().actors(index - 1).lane() != plan::COLLECTIVES) continue;
    overlapped += std::ranges::count(plan.step().actors(index).producers(), index - 1) == 0 ? 1 : 0;
  }
  EXPECT_EQ(overlapped, 4);
}

TEST_F(Passes, CopiesKeepSharedMomentsFromACollective) {
  const ValueId moments = graph_.Add(ops::kBatchMoments, {Input({4, 2})}, ops::BatchNormAttrs{{4}, {4}});
  Output(graph_.Add(ops::kAllReduce, {moments}, ops::CollectiveAttrs{}));
  Output(moments);
  InsertCopies(graph_);
  EXPECT_EQ(Ops(), "batch_moments slice all_reduce slice");
}

TEST_F(Passes, MemoryWorksInPlaceAlongAChain) {
  ValueId x = Input({64});
  for (int i = 0; i < 10; ++i) x = Map(kExp, {x});
  Output(x);
  options_.disabled_passes = {"fusion"};
  EXPECT_EQ(Compile(1).arena_bytes(), (2 + 1 + 2) * 256) << "two slots in, one buffer, two slots out";
}

TEST_F(Passes, EachIsDumpedByName) {
  TrainChain(1, 4);
  std::vector<std::string> names;
  options_.dump = [&](std::string_view pass, const std::string& text) {
    names.emplace_back(pass);
    EXPECT_NE(text.find("matmul"), std::string::npos);
    return absl::OkStatus();
  };
  options_.disabled_passes = {"fold"};
  Compile(2);
  EXPECT_EQ(absl::StrJoin(names, " "),
            "decompose simplify patterns heads precision stages context tensor_search zero autodiff "
            "optimizer heads "
            "patterns simplify dead_code sparse_updates stored_weights mark_updates simplify transfers "
            "recompute placement "
            "partition layout fusion prefetch copies order buckets groups chains plan");
}

}  // namespace
}  // namespace sluice::test

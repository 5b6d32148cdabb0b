// Every kind of parallelism, and mixtures of them, against one rank.
#include <cmath>

#include "test/job/parallel/jobs.h"

namespace sluice::test {
namespace {

struct Layout {
  const char* name;
  int ranks;
  Parallel parallel;
};

const Layout kLayouts[] = {
    {"Data", 4, {}},
    {"Tensor", 2, {.tensor = 2}},
    {"TensorOnThree", 3, {.tensor = 3}},
    {"Accumulation", 1, {.micro_batches = 3}},
    {"Pipeline", 2, {.pipeline = 2}},
    {"LongPipeline", 4, {.pipeline = 4, .micro_batches = 6}},
    {"ShardedOptimizer", 3, {.micro_batches = 2, .shard = Shard::kOptimizer}},
    {"ShardedGradients", 2, {.micro_batches = 2, .shard = Shard::kGradients}},
    {"ShardedParameters", 7, {.shard = Shard::kParameters}},
    {"Recomputation", 2, {.recompute = true}},
    {"TensorAndData", 4, {.tensor = 2, .shard = Shard::kOptimizer}},
    {"PipelineAndData", 6, {.pipeline = 3, .micro_batches = 2, .shard = Shard::kGradients}},
    {"Interleaving", 2, {.pipeline = 2, .micro_batches = 6, .interleave = 2}},
    {"RaggedInterleaving",
     4,
     {.pipeline = 2, .micro_batches = 3, .shard = Shard::kParameters, .interleave = 2}},
    {"All",
     8,
     {.tensor = 2, .pipeline = 2, .micro_batches = 2, .shard = Shard::kParameters, .recompute = true}},
};

class Modes : public testing::TestWithParam<Layout> {
 protected:
  static void Check(const Example& example, const Parallel& reference = {}) {
    const Tensors expected = Train(example, reference);
    OnRanks(GetParam().ranks, [&](const Cluster& cluster) {
      EXPECT_TRUE(Near(Train(example, GetParam().parallel, cluster), expected, 1e-4))
          << "rank " << cluster.rank();
    });
  }
};

TEST_P(Modes, Gpt2MatchesOneRank) { Check(Gpt2Example(kSmallGpt2, 6)); }
TEST_P(Modes, VitMatchesOneRank) { Check(VitExample()); }
// Its batch norm works on each micro-batch.
TEST_P(Modes, OnnxMatchesOneRank) {
  Check(OnnxExample(), {.micro_batches = GetParam().parallel.micro_batches});
}

TEST_P(Modes, GivenGradientsMatchDerivedOnes) {
  const Tensors expected = Train(CustomOpsExample(/*given_gradients=*/false), {});
  OnRanks(GetParam().ranks, [&](const Cluster& cluster) {
    EXPECT_TRUE(Near(Train(CustomOpsExample(/*given_gradients=*/true), GetParam().parallel, cluster),
                     expected, 1e-4));
  });
}

INSTANTIATE_TEST_SUITE_P(, Modes, testing::ValuesIn(kLayouts),
                         [](const testing::TestParamInfo<Layout>& layout) { return layout.param.name; });

// Its three channels leave a rank none.
TEST(Layouts, ConvolutionsShareTheirChannels) {
  Example example = ResNetExample(6, 3);
  example.job.SyncBatchNorm();
  const Tensors expected = Train(example, {});
  OnRanks(8, [&](const Cluster& cluster) {
    EXPECT_TRUE(Near(Train(example, {.tensor = 4}, cluster), expected, 1e-4));
  });
}

void ExpectOneRanksResults(const Example& example, std::initializer_list<std::pair<int, Parallel>> layouts) {
  const Tensors expected = Train(example, {});
  for (int number = 0; const auto& [ranks, parallel] : layouts) {
    OnRanks(ranks, [&](const Cluster& cluster) {
      EXPECT_TRUE(Near(Train(example, parallel, cluster), expected, 1e-4)) << "layout " << number;
    });
    ++number;
  }
}

// Neither the tokens nor the heads divide evenly.
TEST(Layouts, RanksShareSequences) {
  for (const Example& example : {Gpt2Example(kSmallGpt2, 6), VitExample(), MixtralExample()}) {
    ExpectOneRanksResults(example, {{3, {.context = 3}},
                                    {4, {.shard = Shard::kParameters, .context = 2}},
                                    {8,
                                     {.tensor = 2,
                                      .pipeline = 2,
                                      .micro_batches = 2,
                                      .recompute = true,
                                      .context = 2,
                                      .interleave = 2}}});
  }
}

TEST(Layouts, RanksShareExperts) {
  ExpectOneRanksResults(
      MixtralExample(),
      {{3, {.expert = 3}},
       {4, {.micro_batches = 3, .shard = Shard::kGradients, .expert = 2}},
       {8, {.tensor = 2, .pipeline = 2, .micro_batches = 2, .expert = 2, .interleave = 2}}});
}

TEST(Layouts, WeightsGoInAndComeOutWhole) {
  const Example example = Gpt2Example(kSmallGpt2, 6);
  Tensors weights = Must(Must(example.job.Compile()).Weights());
  for (auto& [name, tensor] : weights) tensor = Noise(name, tensor.shape());
  OnRanks(8, [&](const Cluster& cluster) {
    const Parallel parallel{.tensor = 2, .pipeline = 2, .shard = Shard::kParameters};
    Program program = Must(JobBuilder(example.job).Parallelize(parallel).Compile(cluster));
    Must(program.SetWeights(weights));
    EXPECT_TRUE(Near(Must(program.Weights(5)), cluster.rank() == 5 ? weights : Tensors(), 0));
    EXPECT_TRUE(Refused(program.Weights(8).status(), {"rank 8", "0 to 7"}));
  });
}

TEST(Layouts, ARankMayPassOnlyItsRows) {
  const Example example = VitExample();
  const double expected = Train(example, {}).at("loss 0").At(0);
  OnRanks(4, [&](const Cluster& cluster) {
    Program program =
        Must(JobBuilder(example.job).Parallelize({.tensor = 2, .micro_batches = 2}).Compile(cluster));
    const std::vector<int64_t> rows = program.Rows(6);
    EXPECT_EQ(rows, cluster.rank() < 2 ? (Shape{0, 1, 3, 4}) : (Shape{2, 5}));
    Tensors own;
    for (const auto& [name, whole] : example.inputs) {
      Shape shape = whole.shape();
      shape[0] = std::ssize(rows);
      const Tensor& part = own[name] = Tensor(whole.dtype(), shape);
      const int64_t bytes = whole.bytes() / 6;
      for (int64_t i = 0; i < shape[0]; ++i)
        std::copy_n(static_cast<char*>(whole.data()) + rows[i] * bytes, bytes,
                    static_cast<char*>(part.data()) + i * bytes);
    }
    EXPECT_NEAR(Must(Must(program.Step(own)).Number("loss")), expected, 1e-5);
  });
}

TEST(Layouts, AShortBatchNeedNotFillTheMicroBatches) {
  const Example full = Gpt2Example(kSmallGpt2, 8);
  const Tensors inputs = Gpt2Example(kSmallGpt2, 3).inputs;
  const auto step = [&](const Parallel& parallel, const Cluster& cluster) {
    Program program = Must(JobBuilder(full.job).Parallelize(parallel).Compile(cluster));
    Must(program.Step(inputs, 3));
    return Must(program.Weights());
  };
  const Tensors expected = step({}, Cluster());
  OnRanks(4, [&](const Cluster& cluster) {
    EXPECT_TRUE(Near(step({.pipeline = 2, .micro_batches = 4}, cluster), expected, 1e-4));
  });
}

// One target at a loss of 4 and three at 2, and a micro-batch with none.
TEST(Layouts, MicroBatchesAreWeightedByTheirTargets) {
  const auto logit = [](double loss) { return static_cast<float>(std::log(std::expm1(loss))); };
  std::vector<float> logits;
  for (int row = 0; row < 9; ++row) logits.insert(logits.end(), {0, logit(row == 0 ? 4 : 2)});
  constexpr int64_t kNone = kIgnoredTarget;
  const Tensor targets = Tensor::Of<int64_t>({9}, {0, kNone, kNone, 0, 0, 0, kNone, kNone, kNone});
  JobBuilder job = CpuJob([](const Scope& scope, const Inputs& in) -> Outputs {
    return {
        {"loss", CrossEntropy(in["x"] + scope.Parameter("bias", {2}, Initializer::Constant(0)), in["y"])}};
  });
  job.Input("x", {9, 2})
      .Input("y", {9}, DType::kI64)
      .Minimize("loss", Sgd{.lr = 1})
      .Parallelize({.micro_batches = 3});
  Program program = Must(job.Compile());
  EXPECT_NEAR(Must(Must(program.Step({{"x", Tensor::Of({9, 2}, logits)}, {"y", targets}})).Number("loss")),
              2.5, 1e-5);
  EXPECT_NEAR(Must(program.Weights()).at("bias").At(0), 1 - (std::exp(-4) + 3 * std::exp(-2)) / 4, 1e-5);
}

}  // namespace
}  // namespace sluice::test

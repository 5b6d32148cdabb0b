#include <cmath>

#include "test/job/api/support.h"

namespace sluice::test {
namespace {

Outputs Classifier(const Scope& scope, const Inputs& in) {
  const Value logits = models::Mlp(scope, in["x"], {5, 8, 10});
  return {{"loss", CrossEntropy(logits, in["y"])},
          {"logits", logits},
          {"top", ArgMax(logits, 1)},
          {"positive", Less(0, logits)}};
}

JobBuilder ClassifierJob(int64_t batch, double momentum = 0.9) {
  return CpuJob(Classifier)
      .Input("x", {batch, 5})
      .Input("y", {batch}, DType::kI64)
      .Minimize("loss", Sgd{.lr = 0.5, .momentum = momentum});
}

Tensors Batch(int64_t size) { return {{"x", Noise("x", {size, 5})}, {"y", Labels("y", size)}}; }

Tensor Rows(const Tensor& whole, int64_t begin, int64_t end) {
  Shape shape = whole.shape();
  const int64_t row_bytes = whole.bytes() / std::exchange(shape[0], end - begin);
  return {whole.dtype(),
          shape,
          {std::make_shared<Tensor>(whole), static_cast<char*>(whole.data()) + begin * row_bytes}};
}

// The last step's outputs, and the weights.
Tensors Train(const Cluster& cluster, const std::vector<int64_t>& sizes) {
  Program program = Must(ClassifierJob(sizes[0]).Compile(cluster));
  Tensors all;
  for (const int64_t size : sizes) {
    const Results results = Must(program.Step(Batch(size), size));
    for (const char* name : {"loss", "logits", "top", "positive"}) all[name] = Must(results.Get(name));
  }
  all.merge(Must(program.Weights()));
  return all;
}

TEST(DataParallel, UnevenAndEmptySharesMatchOneRank) {
  for (const std::vector<int64_t>& sizes : std::vector<std::vector<int64_t>>{{7, 7}, {8, 1}, {1, 2, 1}}) {
    const Tensors alone = Train(Cluster(), sizes);
    for (const int ranks : {2, 3}) {
      OnRanks(ranks, [&](const Cluster& cluster) { EXPECT_TRUE(Near(Train(cluster, sizes), alone, 1e-5)); });
    }
  }
}

TEST(DataParallel, ARankMayPassJustItsRows) {
  const Tensors alone = Train(Cluster(), {7});
  OnRanks(2, [&](const Cluster& cluster) {
    Program program = Must(ClassifierJob(7).Compile(cluster));
    Tensors mine = Batch(7);
    for (auto& [name, tensor] : mine) tensor = cluster.rank() == 0 ? Rows(tensor, 0, 4) : Rows(tensor, 4, 7);
    EXPECT_TRUE(Near({{"logits", Must(Must(program.Step(mine)).Get("logits"))}},
                     {{"logits", alone.at("logits")}}, 1e-5));
  });
}

TEST(DataParallel, WrongRowsOnOneRankStopAll) {
  OnRanks(2, [&](const Cluster& cluster) {
    Program program = Must(ClassifierJob(8).Compile(cluster));
    Tensors mine = Batch(4);
    if (cluster.rank() == 1) mine["y"].values<int64_t>()[2] = 10;
    const absl::StatusOr<Results> results = program.Step(mine);
    EXPECT_TRUE(
        Refused(results.ok() ? results->Get("loss").status() : results.status(), {"class 10", "sample 6"}));
  });
}

TEST(DataParallel, TheLossIsAMeanOverTargetsNotOverRanks) {
  // Class 0 of the logits (0, log(e^L - 1)) has the loss L. The ranks hold one target, three, and none.
  const auto logit = [](double loss) { return static_cast<float>(std::log(std::expm1(loss))); };
  const Tensor x = Tensor::Of<float>(
      {9, 2}, {0, logit(4), 0, 0, 0, 0, 0, logit(2), 0, logit(2), 0, logit(2), 0, 0, 0, 0, 0, 0});
  const Model model = [](const Scope& scope, const Inputs& in) -> Outputs {
    return {{"loss", CrossEntropy(in["x"] + scope.Parameter("bias", {2}, {}), in["y"])},
            {"count", CountTargets(in["y"])}};
  };
  OnRanks(3, [&](const Cluster& cluster) {
    Program program = Must(CpuJob(model)
                               .Input("x", {9, 2})
                               .Input("y", {9}, DType::kI64)
                               .Minimize("loss", Sgd{.lr = 1})
                               .Compile(cluster));
    const Results none =
        Must(program.Step({{"x", x}, {"y", Tensor::Of({9}, std::vector<int64_t>(9, -100))}}));
    EXPECT_EQ(Must(none.Number("loss")), 0);
    const Results some = Must(program.Step(
        {{"x", x}, {"y", Tensor::Of<int64_t>({9}, {0, -100, -100, 0, 0, 0, -100, -100, -100})}}));
    EXPECT_NEAR(Must(some.Number("loss")), 2.5, 1e-5);
    EXPECT_EQ(Must(some.Number("count")), 4);
    const double gradient = (-std::expm1(-4) - 3 * std::expm1(-2)) / 4;
    EXPECT_NEAR(Must(program.Weights()).at("bias").At(0), gradient, 1e-5);
  });
}

TEST(DataParallel, EvaluationCountsExactly) {
  const Model model = [](const Scope&, const Inputs& in) -> Outputs {
    return {{"correct", CountCorrect(in["x"], in["y"])}, {"count", CountTargets(in["y"])}};
  };
  // All logits tie, so the first class is predicted.
  const Tensors batch{{"x", Tensor(DType::kF32, {10, 3})},
                      {"y", Tensor::Of<int64_t>({10}, {0, 1, 0, 0, 2, 0, 0, 0, 1, 0})}};
  for (const int ranks : {1, 3, 4}) {
    OnRanks(ranks, [&](const Cluster& cluster) {
      Program program =
          Must(CpuJob(model).Input("x", {10, 3}).Input("y", {10}, DType::kI64).Compile(cluster));
      const Results results = Must(program.Evaluate(batch));
      EXPECT_EQ(Must(results.Number("count")), 10);
      EXPECT_EQ(Must(results.Number("correct")), 7);
    });
  }
}

Outputs Normalize(const Scope& scope, const Inputs& in) {
  const Value y = nn::BatchNorm(scope / "bn", in["x"]);
  return {{"y", y}, {"loss", Mean(y * in["x"])}};
}

TEST(DataParallel, SynchronisedBatchNormWeighsRanksByTheirSamples) {
  // Shares of 2, 1 and 1; and of 1 each and nothing.
  for (const int ranks : {3, 5}) {
    OnRanks(ranks, [&](const Cluster& cluster) {
      Program program =
          Must(CpuJob(Normalize).Input("x", {4, 1}).Minimize("loss", Sgd{}).SyncBatchNorm().Compile(cluster));
      const Results results = Must(program.Step({{"x", Tensor::Of<float>({4, 1}, {1, 2, 3, 6})}}));
      EXPECT_NEAR(Must(results.Get("y")).At(3), (6 - 3) / std::sqrt(3.5), 1e-5);
      const Tensors weights = Must(program.Weights());
      EXPECT_NEAR(weights.at("bn.running_mean").At(0), 0.3, 1e-6);
      EXPECT_NEAR(weights.at("bn.running_var").At(0), 1.366667, 1e-6);
      EXPECT_EQ(weights.at("bn.num_batches_tracked").At(0), 1);
    });
  }
}

TEST(DataParallel, BatchNormDoesNotCancelFarFromZero) {
  std::vector<float> values(1000);
  for (size_t i = 0; i < values.size(); ++i) values[i] = i % 2 == 0 ? 9999 : 10001;
  OnRanks(2, [&](const Cluster& cluster) {
    Program program = Must(
        CpuJob(Normalize).Input("x", {1000, 1}).Minimize("loss", Sgd{}).SyncBatchNorm().Compile(cluster));
    EXPECT_NEAR(Must(Must(program.Step({{"x", Tensor::Of({1000, 1}, values)}})).Get("y")).At(1), 1, 1e-3);
    EXPECT_NEAR(Must(program.Weights()).at("bn.running_var").At(0), 0.9 + 0.1 * 1000 / 999, 1e-5);
  });
}

TEST(DataParallel, ARankWithNoSamplesAddsNothingToTheStatistics) {
  OnRanks(3, [&](const Cluster& cluster) {
    Program program = Must(CpuJob(Normalize).Input("x", {2, 1, 2}).Minimize("loss", Sgd{}).Compile(cluster));
    Must(program.Step({{"x", Tensor::Of<float>({2, 1, 2}, {1, 3, 10, 16})}}));
    const Tensors weights = Must(program.Weights());
    EXPECT_NEAR(weights.at("bn.running_mean").At(0), 0.1 * (2 + 13) / 2, 1e-6);
    EXPECT_NEAR(weights.at("bn.running_var").At(0), 0.9 + 0.1 * (2 + 18) / 2, 1e-6);
  });
}

TEST(DataParallel, SyntheticDataDoesNotDependOnTheRanks) {
  const auto run = [](const Cluster& cluster) {
    Program program = Must(CpuJob(Classifier)
                               .SyntheticInput("x", {7, 5}, DType::kF32, Initializer::Normal(0, 1))
                               .SyntheticInput("y", {7}, DType::kI64, Initializer::Uniform(0, 10))
                               .Minimize("loss", AdamW{})
                               .Compile(cluster));
    Must(program.Step({}));
    const Results results = Must(program.Step({}));
    return Tensors{{"loss", Must(results.Get("loss"))}, {"logits", Must(results.Get("logits"))}};
  };
  const Tensors alone = run(Cluster());
  OnRanks(3, [&](const Cluster& cluster) { EXPECT_TRUE(Near(run(cluster), alone, 1e-5)); });
}

TEST(DataParallel, StatisticsOfAShardedConstantAreSummedOnce) {
  const Model model = [](const Scope& scope, const Inputs& in) -> Outputs {
    const Value fixed = nn::BatchNorm(scope / "bn", scope.Constant(Noise("table", {6, 2})));
    return {{"loss", Sum(Tanh(fixed * in["x"]))}};
  };
  const auto run = [&](const Cluster& cluster) {
    Program program = Must(
        CpuJob(model).Input("x", {6, 2}).Minimize("loss", Sgd{.lr = 1}).SyncBatchNorm().Compile(cluster));
    for (int step = 0; step < 2; ++step) Must(program.Step({{"x", Noise("x", {6, 2})}}));
    return Must(program.Weights());
  };
  const Tensors alone = run(Cluster());
  OnRanks(2, [&](const Cluster& cluster) { EXPECT_TRUE(Near(run(cluster), alone, 1e-5)); });
}

TEST(DataParallel, RanksWithDifferentJobsAllRefuse) {
  OnRanks(2, [](const Cluster& cluster) {
    EXPECT_TRUE(Refused(ClassifierJob(4).Seed(cluster.rank()).Compile(cluster).status(),
                        {"seed 0", "rank 1 has the seed 1"}));
    EXPECT_TRUE(Refused(ClassifierJob(4, 0.5 + 0.1 * cluster.rank()).Compile(cluster).status(),
                        {"model and optimizer"}));
    EXPECT_TRUE(
        Refused(ClassifierJob(4).Threads(1 - cluster.rank()).Compile(cluster).status(), {"threads is 0"}));
    const Precision precision = cluster.rank() == 0 ? Precision::kF32 : Precision::kBf16;
    EXPECT_TRUE(Refused(ClassifierJob(4).MixedPrecision(precision).Compile(cluster).status(),
                        {"rank 1 has the precision bf16"}));
    EXPECT_TRUE(
        Refused(ClassifierJob(4).Parallelize({.micro_batches = 1 + cluster.rank()}).Compile(cluster).status(),
                {"rank 1"}));
  });
}

}  // namespace
}  // namespace sluice::test

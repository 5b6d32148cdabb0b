// Gradients that travel as bf16.
#include <cmath>

#include "test/job/parallel/jobs.h"

namespace sluice::test {
namespace {

constexpr Shard kShards[] = {Shard::kNone, Shard::kOptimizer, Shard::kGradients, Shard::kParameters};
// The most by which rounding to bf16 changes a number, relative to it.
constexpr double kRounding = 1.0 / 256;

Parallel InBf16(Parallel parallel) {
  parallel.gradient_traffic = GradientTraffic::kBf16;
  return parallel;
}

// Each rank's gradient is its row of x, so one step from zero leaves minus their sum in the weight.
TEST(Traffic, ASumIsWithinOneRoundingForEachRankAndTheLossIsNotRounded) {
  constexpr int kRanks = 3;
  constexpr int64_t kWidth = 1000;
  const Tensor x = Noise("x", {kRanks, kWidth});
  JobBuilder job = CpuJob([](const Scope& scope, const Inputs& in) -> Outputs {
    return {{"loss", Sum((scope.Parameter("w", {kWidth}, Initializer::Constant(0)) + 1) * in["x"])}};
  });
  job.Input("x", x.shape()).Minimize("loss", Sgd{.lr = 1});
  for (const Shard shard : kShards) {
    OnRanks(kRanks, [&](const Cluster& cluster) {
      Program program = Must(JobBuilder(job).Parallelize(InBf16({.shard = shard})).Compile(cluster));
      const double loss = Must(Must(program.Step({{"x", x}})).Get("loss")).At(0);
      const Tensor weight = Must(program.Weights()).at("w");
      EXPECT_EQ(ValuesOf(weight), ValuesOf(weight.Cast(DType::kBF16)));
      double total = 0;
      double shrinkage = 0;
      for (int64_t i = 0; i < kWidth; ++i) {
        double sum = 0;
        double size = 0;
        for (int rank = 0; rank < kRanks; ++rank) {
          sum += x.At(rank * kWidth + i);
          size += std::abs(x.At(rank * kWidth + i));
        }
        ASSERT_NEAR(-weight.At(i), sum, kRanks * kRounding * size);
        total += sum;
        shrinkage += (std::abs(sum) - std::abs(weight.At(i))) / kWidth;
      }
      EXPECT_NEAR(shrinkage, 0, kRounding / 16) << "sums must round to nearest";
      EXPECT_NEAR(loss, total, 1e-3);
    });
  }
}

TEST(Traffic, Gpt2TrainsAsInF32) {
  const Example example = Gpt2Example(kSmallGpt2, 6);
  const Tensors expected = Train(example, {});
  for (const Parallel& parallel :
       {Parallel{}, Parallel{.tensor = 2, .shard = Shard::kOptimizer},
        Parallel{.pipeline = 2, .micro_batches = 2, .shard = Shard::kParameters}}) {
    OnRanks(4, [&](const Cluster& cluster) {
      const Tensors actual = Train(example, InBf16(parallel), cluster);
      EXPECT_TRUE(Near(actual, expected, 1e-2));
      EXPECT_FALSE(Near(actual, expected, 1e-5));
    });
  }
}

TEST(Traffic, HalvesTheBytesOfGradientsAlone) {
  constexpr models::Gpt2Options kGpt2{.layers = 2, .heads = 4, .width = 64, .context = 16, .vocab = 200};
  for (const Precision precision : {Precision::kF32, Precision::kBf16, Precision::kF16}) {
    JobBuilder job = Gpt2Example(kGpt2, 8).job.Device(DeviceKind::kCuda).MixedPrecision(precision);
    const auto sent = [&](const Parallel& parallel) {
      return static_cast<double>(Must(job.Parallelize(parallel).Plan(4)).sent_bytes);
    };
    // A reduce-scatter is half of an all-reduce.
    const double all_reduce = sent({});
    for (const Shard shard : kShards) {
      EXPECT_NEAR((sent({.shard = shard}) - sent(InBf16({.shard = shard}))) / all_reduce,
                  shard == Shard::kNone ? 0.5 : 0.25, 0.001);
    }
    EXPECT_EQ(sent(InBf16({.tensor = 4})), sent({.tensor = 4}));
  }
}

TEST(Traffic, RunningStatisticsAreNotRounded) {
  JobBuilder job = CpuJob([](const Scope& scope, const Inputs& in) -> Outputs {
    return {{"loss", Mean(Tanh(nn::BatchNorm(scope / "bn", in["x"])))}};
  });
  const Tensor x = Noise("x", {6, 3, 2, 2});
  job.Input("x", x.shape()).Minimize("loss", Sgd{.lr = 1});
  for (const bool synchronised : {false, true}) {
    OnRanks(2, [&](const Cluster& cluster) {
      const auto statistics = [&](const Parallel& parallel) {
        Program program =
            Must(JobBuilder(job).SyncBatchNorm(synchronised).Parallelize(parallel).Compile(cluster));
        Must(program.Step({{"x", x}}));
        Tensors weights = Must(program.Weights());
        EXPECT_EQ(weights.erase("bn.weight") + weights.erase("bn.bias"), 2);
        return weights;
      };
      const Tensors expected = statistics({});
      EXPECT_TRUE(Near(statistics(InBf16({})), expected, 0));
    });
  }
}

TEST(Traffic, IsNeitherIgnoredInSilenceNorLeftToDifferAmongRanks) {
  JobBuilder job = Gpt2Example(kSmallGpt2, 6).job;
  const PlanSummary alone = Must(job.Parallelize(InBf16({})).Plan(1));
  EXPECT_NE(alone.explanation.find("gradient_traffic: bf16 does nothing here"), std::string::npos);
  EXPECT_EQ(alone.parallel.gradient_traffic, GradientTraffic::kBf16);
  OnRanks(2, [&](const Cluster& cluster) {
    const Parallel own = cluster.rank() == 0 ? Parallel() : InBf16({});
    EXPECT_TRUE(Refused(JobBuilder(job).Parallelize(own).Compile(cluster).status(),
                        {"rank 1 has {gradient_traffic: bf16}"}));
  });
}

}  // namespace
}  // namespace sluice::test

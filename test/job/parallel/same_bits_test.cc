// With fixed shares, nothing tells on how many ranks a job ran.
#include <filesystem>

#include "test/job/parallel/jobs.h"

namespace sluice::test {
namespace {

constexpr Parallel kEightShares{.fixed_shares = 8};

// Its shares differ in size.
Example ClippedGpt2() {
  Example example = Gpt2Example(kSmallGpt2, 20, AdamW{.lr = 0.01});
  example.job.ClipGradients(0.1);
  return example;
}

void ExpectSameBits(const Example& example, int chunks) {
  const Tensors expected = Train(example, kEightShares);
  const auto expect = [&](int ranks, Parallel parallel) {
    parallel.fixed_shares = 8;
    OnRanks(ranks, [&](const Cluster& cluster) {
      EXPECT_TRUE(Near(Train(example, parallel, cluster), expected, 0))
          << ranks << " ranks, shard " << static_cast<int>(parallel.shard.value_or(Shard::kNone));
    });
  };
  for (const int ranks : {2, 4, 8}) {
    for (const Shard shard : {Shard::kNone, Shard::kOptimizer, Shard::kGradients, Shard::kParameters})
      expect(ranks, {.shard = shard});
  }
  expect(4, {.pipeline = 2, .shard = Shard::kGradients, .recompute = true});
  expect(2, {.pipeline = 2, .interleave = chunks});
}

TEST(FixedShares, ClippingSumsWeightsInOneOrderHoweverTheyAreSplit) {
  Example example = ResNetExample(16, 6);
  example.job.ClipGradients(0.1);
  ExpectSameBits(example, /*chunks=*/1);
}

TEST(FixedShares, ResNetHasTheSameBitsOnAnyRanks) { ExpectSameBits(ResNetExample(16, 4), /*chunks=*/1); }
TEST(FixedShares, Gpt2HasTheSameBitsOnAnyRanks) { ExpectSameBits(ClippedGpt2(), /*chunks=*/2); }

TEST(FixedShares, WhatIsRecomputedRoundsAsItDidAtFirst) {
  for (Example example : {ClippedGpt2(), ResNetExample(16, 4)}) {
    example.job.MixedPrecision(Precision::kBf16);
    EXPECT_TRUE(
        Near(Train(example, {.recompute = true, .fixed_shares = 2}), Train(example, {.fixed_shares = 2}), 0));
  }
}

TEST(FixedShares, ComputeTheUsualStep) {
  const Example example = Gpt2Example(kSmallGpt2, 20);
  EXPECT_TRUE(Near(Train(example, kEightShares), Train(example, {}), 1e-4));
  OnRanks(4, [&](const Cluster& cluster) {
    EXPECT_FALSE(Near(Train(example, {}, cluster), Train(example, {}), 0)) << "without them, bits differ";
  });
}

// Large enough for threads to share each kernel.
TEST(FixedShares, ThreadsChangeNoBit) {
  for (Example example :
       {ResNetExample(96, 80),
        Gpt2Example({.layers = 1, .heads = 2, .width = 192, .context = 160, .vocab = 600, .dropout = 0.1},
                    4)}) {
    const Tensors expected = Train(example, {.fixed_shares = 2});
    example.job.Threads(3);
    EXPECT_TRUE(Near(Train(example, {.fixed_shares = 2}), expected, 0));
  }
}

TEST(FixedShares, AResumeOnHalfTheRanksChangesNoBit) {
  const std::string folder = testing::TempDir() + "same-bits";
  for (const Example& example : {ResNetExample(16, 4), ClippedGpt2()}) {
    const Tensors expected = Train(example, kEightShares);
    const auto go_on = [&](const Cluster& cluster, Shard shard, int steps) {
      Program program =
          Must(JobBuilder(example.job).Parallelize({.shard = shard, .fixed_shares = 8}).Compile(cluster));
      Must(program.Restore(folder));
      for (int step = 0; step < steps; ++step) Must(program.Step(example.inputs));
      Must(program.Save(folder));
      Must(program.Wait());
      return Must(program.Weights());
    };
    OnRanks(8, [&](const Cluster& cluster) { go_on(cluster, Shard::kParameters, 1); });
    OnRanks(4, [&](const Cluster& cluster) {
      for (const auto& [name, weight] : go_on(cluster, Shard::kOptimizer, 2))
        EXPECT_EQ(ValuesOf(weight), ValuesOf(expected.at(name))) << name;
    });
    std::filesystem::remove_all(folder);
  }
}

TEST(FixedShares, RefuseWhatCannotKeepThePromise) {
  const auto refusal = [](Example example, Parallel parallel, int ranks) {
    parallel.fixed_shares = 4;
    return example.job.Parallelize(parallel).Plan(ranks).status();
  };
  EXPECT_TRUE(Refused(ClippedGpt2().job.Parallelize({.tensor = 3, .fixed_shares = 0}).Plan(2).status(),
                      {"fixed_shares is 0"}));
  EXPECT_TRUE(Refused(refusal(ClippedGpt2(), {}, 3), {"fixed_shares is 4", "multiple", "which is 3"}));
  EXPECT_TRUE(Refused(refusal(ClippedGpt2(), {.micro_batches = 1}, 2), {"2 micro-batches and not 1"}));
  EXPECT_TRUE(
      Refused(refusal(ClippedGpt2(), {.gradient_traffic = GradientTraffic::kBf16}, 2), {"gradient_traffic"}));
  EXPECT_TRUE(Refused(refusal(MixtralExample(), {.expert = 2}, 2), {"fixed_shares", "experts"}));
  EXPECT_TRUE(Refused(refusal(OnnxExample(), {}, 2), {"fixed_shares", "sync_batch_norm"}));
}

}  // namespace
}  // namespace sluice::test

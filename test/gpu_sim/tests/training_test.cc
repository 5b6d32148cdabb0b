// The real compiler, runtime, CUDA back end and NCCL communicator, on simulated GPUs.
#include <gtest/gtest.h>

#include <cmath>

#include "test/actor/trace_check.h"
#include "test/gpu_sim/tests/expectations.h"
#include "test/gpu_sim/tests/resnet_run.h"

namespace sluice::gpu_sim {
namespace {

// ResNet-50 has 53, each with two gradients, but the images need none.
constexpr int kResNet50Convolutions = 53 * 3 - 1;

void ExpectSuccess(const Outcome& outcome) {
  for (const absl::Status& status : outcome.statuses) EXPECT_TRUE(status.ok()) << status;
}

void ExpectSameAsCpu(ResNetJob job, uint64_t seed, bool weights_too = true) {
  job.reads_weights = true;
  const Outcome cpu = Train(job, nullptr);
  ExpectSuccess(cpu);
  Simulation simulation({.gpus = job.ranks, .seed = seed});
  const Outcome gpu = Train(job, &simulation);
  ExpectSuccess(gpu);
  ExpectNoFaults(simulation);

  for (const std::vector<double>& losses : gpu.losses) {
    ASSERT_EQ(losses.size(), job.steps + 1);
    for (size_t step = 0; step < losses.size(); ++step)
      EXPECT_NEAR(losses[step], cpu.losses[0].at(step), 1e-4) << step;
  }
  if (!weights_too) return;
  ASSERT_FALSE(cpu.weights.empty());
  for (const auto& [name, expected] : cpu.weights) {
    for (int64_t i = 0; i < expected.size(); ++i)
      ASSERT_NEAR(gpu.weights.at(name).At(i), expected.At(i), 1e-4) << name;
  }
}

TEST(SimulatedTraining, TwoRanksMatchTheCpu) { ExpectSameAsCpu({}, 0); }

TEST(SimulatedTraining, BottlenecksWithSynchronisedBatchNormMatchTheCpu) {
  ExpectSameAsCpu({.model = {.depth = 50, .classes = 5, .blocks = {1, 1}, .width = 4},
                   .steps = 3,
                   .sync_batch_norm = true},
                  1);
}

// AdamW turns a gradient that is only rounding error into a full step.
TEST(SimulatedTraining, AdamWWithAnIdleRankMatchesTheCpu) {
  ExpectSameAsCpu(
      {.batch = 2, .image_size = 32, .ranks = 3, .steps = 3, .optimizer = AdamW{}, .traces = true}, 2,
      /*weights_too=*/false);
}

TEST(SimulatedTraining, ATraceFollowsSlotsAcrossStreams) {
  Simulation simulation({.gpus = 2});
  const Outcome outcome = Train({.batch = 4, .image_size = 12, .steps = 3, .traces = true}, &simulation);
  ExpectSuccess(outcome);
  ExpectNoFaults(simulation);
  const std::vector<test::TracedArrow> arrows = test::CheckedArrows(outcome.trace);
  for (const int rank : {0, 1}) {
    const std::set<std::string> joined = test::JoinedTracks(arrows, rank);
    for (const char* pair : {"loader>copy in", "copy in>compute", "compute>collectives",
                             "collectives>compute", "copy out>consumer"})
      EXPECT_TRUE(joined.contains(pair)) << "rank " << rank << ", " << pair;
  }
}

TEST(SimulatedTraining, LearnsOnOneRank) {
  Simulation simulation;
  const Outcome outcome =
      Train({.batch = 10, .image_size = 12, .ranks = 1, .steps = 16, .evaluates = false}, &simulation);
  ExpectSuccess(outcome);
  ExpectNoFaults(simulation);
  ASSERT_FALSE(outcome.losses[0].empty());
  EXPECT_LT(outcome.losses[0].back(), std::log(5) / 2);
}

TEST(SimulatedOrdering, ResNet50OnEightRanks) {
  for (const uint64_t seed : {0, 1}) {
    const ResNetJob job{.model = {},
                        .batch = 61,
                        .image_size = 224,
                        .ranks = 8,
                        .sync_batch_norm = seed == 1,
                        .evaluates = false};
    Simulation simulation({.gpus = job.ranks, .seed = seed, .arithmetic = false});
    const Outcome outcome = Train(job, &simulation);
    ExpectSuccess(outcome);
    ExpectNoFaults(simulation);
    EXPECT_EQ(outcome.stepping.convolutions, job.ranks * job.steps * kResNet50Convolutions);
    EXPECT_GT(outcome.stepping.collectives, job.ranks * job.steps);
  }
}

TEST(SimulatedOrdering, SmallResNetUnderManySeeds) {
  for (uint64_t seed = 0; seed < 8; ++seed) {
    Simulation simulation({.gpus = 3, .seed = seed, .arithmetic = false});
    ExpectSuccess(Train({.ranks = 3, .steps = 8, .sync_batch_norm = seed % 2 == 1}, &simulation));
    ExpectNoFaults(simulation);
  }
}

// The real cuDNN plans each one, and a plan beyond the workspace is a fault. Tensor cores would mean TF32.
TEST(SimulatedOrdering, EveryConvolutionOfResNet50HasAnH100Engine) {
  for (const int64_t batch : {1, 16, 256}) {
    Simulation simulation({.arithmetic = false});
    const Outcome outcome =
        Train({.model = {}, .batch = batch, .image_size = 224, .ranks = 1, .steps = 1, .evaluates = false},
              &simulation);
    ExpectSuccess(outcome);
    ExpectNoFaults(simulation);
    EXPECT_EQ(outcome.stepping.convolutions, kResNet50Convolutions);
    EXPECT_EQ(outcome.stepping.tensor_core_products, 0);
  }
}

// The other ranks are then inside a collective that can never end.
TEST(SimulatedOrdering, OneRanksFailureStopsAll) {
  for (uint64_t seed = 0; seed < 4; ++seed) {
    Simulation simulation({.gpus = 3, .seed = seed, .arithmetic = false});
    for (const absl::Status& status : Train({.ranks = 3, .failing_step = seed}, &simulation).statuses) {
      EXPECT_NE(status.message().find("the disk is gone"), std::string::npos) << status;
    }
    ExpectNoFaults(simulation);
  }
}

TEST(SimulatedOrdering, MoreRanksThanGpusAreRefused) {
  Simulation simulation({.gpus = 1, .arithmetic = false});
  for (const absl::Status& status : Train({.ranks = 2}, &simulation).statuses) {
    EXPECT_TRUE(absl::IsInvalidArgument(status)) << status;
  }
  ExpectNoFaults(simulation);
}

}  // namespace
}  // namespace sluice::gpu_sim

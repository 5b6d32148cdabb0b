// Mixed precision and TF32 on simulated GPUs.
#include <gtest/gtest.h>

#include <cmath>

#include "test/gpu_sim/tests/expectations.h"
#include "test/gpu_sim/tests/resnet_run.h"
#include "test/tools/launch/variables.h"

namespace sluice::gpu_sim {
namespace {

Outcome Succeed(const ResNetJob& job, Simulation* simulation) {
  Outcome outcome = Train(job, simulation);
  for (const absl::Status& status : outcome.statuses) EXPECT_TRUE(status.ok()) << status;
  if (simulation != nullptr) ExpectNoFaults(*simulation);
  return outcome;
}

struct Setting {
  const char* name;
  Precision precision;
  double rounding;  // The most that one operand is off, relative to its size.
};

class SimulatedPrecision : public testing::TestWithParam<Setting> {};

TEST_P(SimulatedPrecision, FollowsF32OnTwoRanks) {
  ResNetJob job{.model = {.depth = 18, .classes = 5, .blocks = {1}, .width = 8},
                .batch = 15,
                .steps = 2,
                .evaluates = false};
  const std::vector<double> exact = Succeed(job, nullptr).losses[0];
  job.precision = GetParam().precision;
  Simulation simulation({.gpus = job.ranks, .seed = 1});
  const std::vector<double> losses = Succeed(job, &simulation).losses[1];
  ASSERT_EQ(losses.size(), exact.size());
  double worst = 0;
  for (size_t step = 0; step < losses.size(); ++step)
    worst = std::max(worst, std::abs(losses[step] / exact[step] - 1));
  // Four products lie between the images and the loss.
  EXPECT_LT(worst, 4 * GetParam().rounding);
  EXPECT_GT(worst, GetParam().rounding / 100);
}

// The real cuDNN plans each convolution, within its workspace.
TEST_P(SimulatedPrecision, ResNet50RunsOnTensorCores) {
  // It takes a minute to compile one engine for each chain, so just one precision has those.
  const bool leads = GetParam().precision == Precision::kBf16;
  const ScopedVariables off(Variables{{"SLUICE_CUDA_DISABLE", leads ? "tuning" : "chains"}});
  Simulation simulation({.arithmetic = false});
  const Outcome outcome = Succeed({.model = {},
                                   .batch = 256,
                                   .image_size = 224,
                                   .ranks = 1,
                                   .steps = 1,
                                   .precision = GetParam().precision,
                                   .evaluates = false},
                                  &simulation);
  // The classifier has three products.
  EXPECT_EQ(outcome.stepping.tensor_core_products, outcome.stepping.convolutions + 3);
  // All convolutions but the stem, and most gradients of images.
  if (leads) {
    EXPECT_GE(outcome.stepping.epilogues, 52 + 44);
  }
}

INSTANTIATE_TEST_SUITE_P(, SimulatedPrecision,
                         testing::Values(Setting{"Bf16", Precision::kBf16, 0x1p-8},
                                         Setting{"F16", Precision::kF16, 0x1p-11},
                                         Setting{"Tf32", Precision::kTf32, 0x1p-10}),
                         [](const testing::TestParamInfo<Setting>& setting) { return setting.param.name; });

}  // namespace
}  // namespace sluice::gpu_sim

// Many weights in one launch.
#include "test/gpu_sim/tests/expectations.h"
#include "test/job/parallel/jobs.h"

namespace sluice::gpu_sim {
namespace {

using test::Must;

TEST(SimulatedGroups, ClipAsTheCpuDoes) {
  test::Example example =
      test::Gpt2Example({.layers = 1, .heads = 2, .width = 8, .context = 5, .vocab = 11}, 4);
  example.job.ClipGradients(0.05);
  const Tensors expected = test::Train(example, {});
  example.job.Device(DeviceKind::kCuda);
  const Simulation simulation({.gpus = 2, .seed = 1});
  EXPECT_TRUE(test::Near(test::Train(example, {}), expected, 1e-4));
  test::OnRanks(2, [&](const Cluster& cluster) {
    EXPECT_TRUE(test::Near(test::Train(example, {.shard = Shard::kOptimizer}, cluster), expected, 1e-4));
  });
  ExpectNoFaults(simulation);
}

TEST(SimulatedGroups, ResNet50NeedsNoLaunchForEachWeight) {
  const Model model = [](const Scope& scope, const Inputs& in) -> Outputs {
    return {{"loss", CrossEntropy(models::ResNet(scope, in["x"]), in["y"])}};
  };
  const auto elementwise = [](const PlanSummary& plan) { return test::CountLines(plan, "elementwise"); };
  for (const int ranks : {1, 8}) {
    for (const Precision precision : {Precision::kBf16, Precision::kF16}) {
      JobBuilder job = JobBuilder(model)
                           .Device(DeviceKind::kCuda)
                           .Input("x", {32, 3, 224, 224})
                           .Input("y", {32}, DType::kI64)
                           .MixedPrecision(precision)
                           .Minimize("loss", Sgd{.momentum = 0.9});
      const PlanSummary grouped = Must(job.Plan(ranks));
      const PlanSummary apart = Must(job.DisablePass("groups").Plan(ranks));
      // It has 161 parameters, 54 of which are cast, and 106 running statistics.
      EXPECT_GT(elementwise(apart), 161 + 54 + 106);
      EXPECT_LT(elementwise(grouped), 50) << grouped.listing;
      EXPECT_LT(grouped.peak_bytes, apart.peak_bytes + (int64_t{26} << 20));
    }
  }
}

}  // namespace
}  // namespace sluice::gpu_sim

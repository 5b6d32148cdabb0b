#include <cstdlib>
#include <cstring>
#include <filesystem>

#include "test/gpu_sim/tests/expectations.h"
#include "test/job/files/scratch.h"
#include "test/job/parallel/jobs.h"

namespace sluice::gpu_sim {
namespace {

using test::Must;
using SimulatedCheckpoints = ScratchTest;

TEST_F(SimulatedCheckpoints, ADeterministicJobResumesBitForBit) {
  test::Example example =
      test::Gpt2Example({.layers = 2, .heads = 3, .width = 12, .context = 5, .vocab = 11, .dropout = 0.1}, 6);
  example.job.Device(DeviceKind::kCuda).Deterministic().Parallelize({.shard = Shard::kParameters});
  const Simulation simulation({.gpus = 2, .seed = 3});
  ASSERT_EQ(setenv("NCCL_ALGO", "NVLS", 1), 0);
  test::OnRanks(2, [&](const Cluster& cluster) {
    EXPECT_TRUE(test::Refused(example.job.Compile(cluster).status(), {"NCCL_ALGO is \"NVLS\""}));
  });
  unsetenv("NCCL_ALGO");

  Tensors expected;
  test::OnRanks(2, [&](const Cluster& cluster) {
    Program program = Must(example.job.Compile(cluster));
    // Nothing waits for either step, so the copy must find its place between them.
    Must(program.Step(example.inputs));
    Must(program.Save(here()));
    Must(program.Step(example.inputs));
    if (Tensors weights = Must(program.Weights()); cluster.rank() == 0) expected = std::move(weights);
  });
  test::OnRanks(2, [&](const Cluster& cluster) {
    Program program = Must(example.job.Compile(cluster));
    EXPECT_EQ(Must(program.Restore(here())).value().step, 1);
    Must(program.Step(example.inputs));
    EXPECT_TRUE(test::Near(Must(program.Weights()), expected, 0));
  });
  EXPECT_STREQ(std::getenv("NCCL_ALGO"), "Ring");
  ExpectNoFaults(simulation);
}

TEST_F(SimulatedCheckpoints, AStepThatOneRankCannotLoadLeavesNoTrace) {
  test::Example example =
      test::Gpt2Example({.layers = 1, .heads = 3, .width = 12, .context = 5, .vocab = 11, .dropout = 0.1}, 6);
  example.job.Device(DeviceKind::kCuda).Deterministic().Parallelize({.shard = Shard::kParameters});
  const Simulation simulation({.gpus = 2, .seed = 3});
  const auto train = [&](bool disturbed) {
    Tensors weights;
    test::OnRanks(2, [&](const Cluster& cluster) {
      Program program = Must(example.job.Compile(cluster));
      Must(program.Step(example.inputs));
      if (disturbed) {
        absl::Status cause;
        const auto load = [&](int64_t /*first_row*/, const Tensors& rows) {
          for (const auto& [name, tensor] : rows) std::memset(tensor.data(), 0, tensor.bytes());
          return cluster.rank() == 1 ? absl::NotFoundError("no such sample") : absl::OkStatus();
        };
        Must(program.Submit(
            {.batch = 6, .load = load, .withdrawn = [&](const absl::Status& why) { cause = why; }}));
        EXPECT_TRUE(absl::IsCancelled(program.Wait()));
        EXPECT_EQ(cause, absl::NotFoundError("no such sample"));
      }
      Must(program.Step(example.inputs));
      if (Tensors own = Must(program.Weights(0)); cluster.rank() == 0) weights = std::move(own);
    });
    return weights;
  };
  EXPECT_TRUE(test::Near(train(true), train(false), 0));
  ExpectNoFaults(simulation);
}

}  // namespace
}  // namespace sluice::gpu_sim

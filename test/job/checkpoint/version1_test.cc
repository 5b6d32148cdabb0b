// version1/ was written by the first release with checkpoints, and must never be made again: it stands for
// what users have stored. Four ranks (tensor 2, ZeRO 3) saved step 3 of the job below. expected.safetensors
// is from one rank that was never stopped: its weights at step 3, and its losses at steps 4 to 6.
#include "test/job/checkpoint/runs.h"

namespace sluice::test {
namespace {

constexpr char kFolder[] = "test/job/checkpoint/version1";

// Spelled out here, so that no change to the other tests' jobs reaches it.
Example Version1Job() {
  JobBuilder job = CpuJob([](const Scope& scope, const Inputs& in) -> Outputs {
    const Value logits = models::Gpt2(
        scope, in["x"], {.layers = 1, .heads = 2, .width = 4, .context = 3, .vocab = 10, .dropout = 0.1});
    return {{"loss", CrossEntropy(logits, in["y"])}};
  });
  job.Input("x", {2, 3}, DType::kI64).Input("y", {2, 3}, DType::kI64).Seed(1).Timeout(60);
  job.Minimize("loss", AdamW{.lr = 0.05, .eps = 1e-4}, CosineSchedule{.total_steps = 8, .warmup_steps = 2});
  const Tensor tokens = Tensor::Of<int64_t>({2, 3}, {3, 1, 4, 1, 5, 9});
  return {job, {{"x", tokens}, {"y", tokens}}};
}

TEST(Version1, ItStillOpensAndContinues) {
  const Example example = Version1Job();
  const Tensors expected = Must(LoadSafetensors(std::string(kFolder) + "/expected.safetensors"));
  for (const int ranks : {1, 2}) {
    OnRanks(ranks, [&](const Cluster& cluster) {
      Program program = Compiled(example, cluster, {.tensor = ranks});
      const Checkpoint checkpoint = Must(program.Restore(kFolder)).value();
      EXPECT_EQ(checkpoint.step, 3);
      EXPECT_EQ(checkpoint.notes, (Notes{{"text", "two\nlines, \"caf\xc3\xa9\""}}));
      Tensors all = Must(program.Weights());
      all.merge(Steps(program, example, 3, 6));
      EXPECT_TRUE(Near(all, expected, 1e-4));
    });
  }
}

}  // namespace
}  // namespace sluice::test

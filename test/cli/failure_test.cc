// Signals, divergence, stalls, and ranks that disagree.
#include <cmath>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <regex>
#include <thread>

#include "absl/strings/str_cat.h"
#include "job/files/safetensors.h"
#include "test/cli/cli_fixture.h"
#include "test/comm/child_process.h"

namespace sluice {
namespace {

using Values = std::vector<double>;

bool HasRankThatCatches(pid_t launcher, int signal) {
  pid_t rank = 0;
  std::ifstream(absl::StrCat("/proc/", launcher, "/task/", launcher, "/children")) >> rank;
  std::ifstream status(absl::StrCat("/proc/", rank, "/status"));
  for (std::string word; status >> word && word != "SigCgt:";) {
  }
  uint64_t caught = 0;
  status >> std::hex >> caught;
  return (caught >> (signal - 1) & 1) != 0;
}

class FailureTest : public CliTest {
 protected:
  // The step of the only checkpoint in `out`.
  static int64_t SavedStep() {
    const Words names = ListFolder("out/checkpoints");
    EXPECT_EQ(names.size(), 1);
    return std::stoll(names.at(0).substr(names.at(0).find('-') + 1));
  }

  // Gives 800 samples, which in file order put this value into the batch of step 6.
  static void PlantInStepSix(float value) {
    WriteSamples("train.st", 800);
    const Tensors samples = LoadSafetensors("train.st").value();
    samples.at("input").values<float>()[(5 * 8 + 7) * 4] = value;
    Save("train.st", samples);
  }

  std::string Diverge(int ranks, Words overrides) const {
    overrides.insert(overrides.end(), {"--overwrite", "steps=1e9", "data.shuffle=false"});
    const Outcome outcome = Sluice(RunWords("out", ranks, overrides));
    EXPECT_EQ(outcome.status, 1) << outcome.output;
    EXPECT_LT(Metric("out", "step").size(), 60);
    EXPECT_FALSE(std::filesystem::exists("out/model.safetensors"));
    return outcome.output;
  }
};

TEST_F(FailureTest, ASignalToAnyProcessSavesOneStep) {
  constexpr int kLauncher = -1;
  int64_t step = 0;
  for (const auto& [target, signal] : {std::pair(kLauncher, SIGTERM), std::pair(kLauncher, SIGUSR1),
                                       std::pair(0, SIGHUP), std::pair(1, SIGINT)}) {
    ChildProcess run(Command(RunWords("out", 2, {"--resume", "steps=1e9", "checkpoint.keep=1"})));
    ASSERT_TRUE(run.AwaitOutput(absl::StrCat("step ", step + 1, "/"))) << run.output();
    kill(target == kLauncher ? run.pid() : TwoRanksOf(run.pid()).at(target), signal);
    EXPECT_EQ(run.Wait(), 128 + signal) << run.output();
    step = SavedStep();
    EXPECT_TRUE(Mentions(run.output(), {absl::StrCat("interrupted after step ", step, ";")}));
    EXPECT_EQ(Metric("out", "step").size(), step);
  }
  const std::string steps = absl::StrCat("steps=", step + 2);
  Train("out", 2, {"--resume", steps});
  Train("whole", 2, {steps});
  EXPECT_EQ(Metric("out", "loss"), Metric("whole", "loss"));
  EXPECT_EQ(ReadBytes("out/model.safetensors"), ReadBytes("whole/model.safetensors"));
}

TEST_F(FailureTest, ASignalDuringStartUpLeavesARunThatResumes) {
  const Words words = RunWords("out", 1, {"--resume", "steps=1e9"});
  ChildProcess first(Command(words));
  ASSERT_TRUE(first.AwaitOutput("step 1/")) << first.output();
  // Until the first run is gone, the second is held in its start-up, waiting for the folder.
  ChildProcess second(Command(words));
  while (!HasRankThatCatches(second.pid(), SIGTERM))
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  kill(second.pid(), SIGTERM);
  std::this_thread::sleep_for(std::chrono::milliseconds(100));  // For the launcher to pass it on.
  kill(first.pid(), SIGKILL);
  EXPECT_EQ(second.Wait(), 128 + SIGTERM);
  EXPECT_TRUE(Mentions(second.output(), {"interrupted after step 0;"}));
  Train("out", 1, {"--resume"});
  EXPECT_EQ(Metric("out", "step"), (Values{1, 2, 3}));
}

TEST_F(FailureTest, ASignalCutsTheLastEvaluationShortAndNeedsNoCheckpointKey) {
  WriteSamples("eval.st", 100000);
  const Words job = {"data.eval.tensors.path=eval.st", "data.batch=1"};
  ChildProcess run(Command(RunWords("out", 2, job)));
  ASSERT_TRUE(run.AwaitOutput("step 3/3")) << run.output();
  kill(TwoRanksOf(run.pid())[1], SIGUSR1);
  EXPECT_EQ(run.Wait(), 128 + SIGUSR1) << run.output();
  EXPECT_EQ(SavedStep(), 3);
  EXPECT_EQ(Metric("out", "step"), (Values{1, 2, 3}));
  WriteSamples("eval.st", 5);
  Train("out", 2, {job[0], job[1], "--resume"});
  EXPECT_EQ(Metric("out", "step"), (Values{1, 2, 3, 3}));
}

TEST_F(FailureTest, ANanInTheDataIsTracedToItsStepOnAnyLayout) {
  PlantInStepSix(NAN);
  for (const std::string layout :
       {"{}", "{shard: parameters}", "{tensor: 2}", "{pipeline: 2, micro_batches: 2}"}) {
    EXPECT_TRUE(Mentions(
        Diverge(2, {"parallel=" + layout, "checkpoint={every: 2, keep: 1}"}),
        {"in step 6, the batch's \"input\" holds NaN on rank ", "checkpoint: out/checkpoints/step-4"}));
    EXPECT_EQ(SavedStep(), 4);
  }
}

TEST_F(FailureTest, TheFirstOpIsFoundWithOrWithoutACheckpoint) {
  // The first layer gives 4 * 3e38.
  PlantInStepSix(3e38);
  Train("start", 1, {"steps=0"});
  const Tensors weights = WeightsOf("start");
  std::ranges::fill(weights.at("0.weight").values<float>(), 4);
  Save("large.st", weights);
  for (const int ranks : {1, 2}) {
    const std::string saves = ranks == 1 ? "checkpoint={every: 1, keep: 1}" : "checkpoint=";
    EXPECT_TRUE(Mentions(
        Diverge(ranks, {"model.weights=large.st", "optimizer.sgd.lr=1e-4", saves}),
        {"in step 6, the op matmul at 0 (job.yaml:2:3) gave inf", ranks == 1 ? "step-5" : "on rank 1"}));
  }
}

TEST_F(FailureTest, AnUpdateThatSpoilsTheWeightsIsNotSaved) {
  // The second step's rate is 1e38, and its gradient is 16.
  Save("train.st", {{"input", Tensor::Of<float>({1, 1}, {1})}, {"target", Tensor::Of<float>({1, 1}, {8})}});
  const std::string output =
      Diverge(1, {"model.mlp.widths=[1, 1]", "loss=mse", "data.batch=1", "checkpoint={every: 1, keep: 1}",
                  "optimizer={sgd: {lr: 1}, schedule: {step: {step_size: 1, gamma: 1e38}}}"});
  EXPECT_TRUE(Mentions(output, {"weights are not finite after step 2; in step 2, the update by the op "}));
  EXPECT_EQ(SavedStep(), 1);
}

TEST_F(FailureTest, F16MaySkipStepsButNotAllOfThem) {
  PlantInStepSix(1e6);
  Train("out", 1, {"precision=f16", "epochs=2", "checkpoint.every=3", "data.shuffle=false"});
  EXPECT_TRUE(std::isnan(Metric("out", "loss").at(5)));
  EXPECT_TRUE(
      Mentions(Diverge(1, {"precision=f16", "data.batch=800"}), {"f16 has skipped", "the op ", "gave inf"}));
}

// With one sample, the output's gradient is 2 * (output - target) times the scale, and f16 ends at 65504. So
// a target of 5e8 overflows at each of the 30 scales from 2^16 to 2^-13, and not at the least, 2^-14.
TEST_F(FailureTest, F16CountsItsSkippedStepsAndFailsWithoutAnUpdate) {
  const auto run = [&](float target, const Words& more) {
    Save("train.st",
         {{"input", Tensor::Of<float>({1, 1}, {1})}, {"target", Tensor::Of<float>({1, 1}, {target})}});
    return Sluice(RunWords("out", 1,
                           Plus({"model.mlp.widths=[1, 1]", "loss=mse", "data.batch=1", "precision=f16",
                                 "optimizer={sgd: {lr: 1e-12}}", "checkpoint.every=20"},
                                more)));
  };
  const Outcome never = run(5e8, {"steps=30"});
  EXPECT_EQ(never.status, 1);
  EXPECT_TRUE(Mentions(never.output, {"f16 has skipped all 30 steps"}));
  EXPECT_FALSE(std::filesystem::exists("out/model.safetensors"));

  const Outcome healthy = run(5e8, {"steps=100", "--resume"});
  EXPECT_EQ(healthy.status, 0) << healthy.output;
  EXPECT_TRUE(Mentions(healthy.output, {"trained 80 steps", "f16 skipped 30 of the run's 100 steps"}));
  EXPECT_NEAR(Metric("out", "loss_scale").back(), 0x1p-14, 1e-9);

  const Outcome stuck = run(5e9, {"steps=200", "--resume"});
  EXPECT_EQ(stuck.status, 1);
  EXPECT_TRUE(Mentions(stuck.output, {"training diverged: f16 has skipped the 40 steps up to step 14"}));
}

TEST_F(FailureTest, BenchTimesNoNan) {
  const auto expect_failure = [&](const Words& flags, std::string_view cause) {
    const Outcome outcome = Sluice(Plus({"bench", "job.yaml"}, flags));
    EXPECT_EQ(outcome.status, 1);
    EXPECT_TRUE(Mentions(outcome.output, {cause}));
    EXPECT_FALSE(Mentions(outcome.output, {"step_ms"}));
  };
  expect_failure({"--set=optimizer.sgd.lr=1e30", "--nproc-per-node=2"}, "the loss is ");
  Train("start", 1, {"steps=0"});
  const Tensors weights = WeightsOf("start");
  weights.at("2.bias").values<float>()[0] = NAN;
  Save("nan.st", weights);
  expect_failure({"--infer", "--set=model.weights=nan.st"}, "holds NaN");
}

TEST_F(FailureTest, AWeightOfMinusInfinityMakesNoModel) {
  Save("train.st", {{"input", Tensor::Of<float>({1, 1}, {1})}, {"target", Tensor::Of<float>({1, 1}, {-8})}});
  const Outcome outcome = Sluice(RunWords(
      "out", 1, {"model.mlp.widths=[1, 1]", "loss=mse", "data.batch=1", "optimizer.sgd.lr=1e38", "steps=1"}));
  EXPECT_EQ(outcome.status, 1);
  EXPECT_TRUE(Mentions(outcome.output, {"weights are not finite after step 1"}));
  EXPECT_FALSE(std::filesystem::exists("out/model.safetensors"));
}

TEST_F(FailureTest, AStoppedRankIsNamedWithTheCollective) {
  ChildProcess run(Command(RunWords("out", 2, {"steps=1e9", "timeout=2", "data.train.synthetic={}"})));
  ASSERT_TRUE(run.AwaitOutput("step 1/")) << run.output();
  const pid_t leader = TwoRanksOf(run.pid())[0];
  ASSERT_GT(leader, 0);
  kill(leader, SIGSTOP);
  EXPECT_EQ(run.Wait(), 1);
  EXPECT_TRUE(Mentions(run.output(), {"not heard from rank 0", "to fill a slot"}));
  // The signal decides which all-reduce it is, and only some have a layer's name before their line.
  const std::regex collective(R"("all_reduce" at [^;]*job\.yaml:2:3\)? waits for the other ranks)");
  EXPECT_TRUE(std::regex_search(run.output(), collective)) << run.output();
}

TEST_F(FailureTest, RanksWithDifferentJobsRefuseButPathsMayDiffer) {
  WriteSamples("more.st", 22);
  WriteSamples("copy.st", 21);
  const Tensors late = LoadSafetensors("copy.st").value();
  late.at("input").values<float>().back() += 1;
  Save("late.st", late);
  const auto with_second_rank = [&](const std::string& change) {
    return Sluice({"launch", "--nproc-per-node=2", "--", "/bin/sh", "-c",
                   R"([ "$RANK" = 0 ] && set -- seed=0; exec "$0" run job.yaml --set "$1")",
                   start() + "/tools/cli/sluice", change});
  };
  const std::pair<std::string, std::string_view> cases[] = {
      {"model.mlp.widths=[4, 6, 3]", "model.mlp.widths is [4, 5, 3] on rank 0 and [4, 6, 3] on rank 1"},
      {"optimizer.sgd.lr=0.2", "optimizer.sgd.lr is 0.1 on rank 0 and 0.2 on rank 1"},
      {"data.train.tensors.path=late.st", "data.train.contents is hash "},
      {"data.train.tensors.path=more.st", "data.train.samples is 21 on rank 0 and 22 on rank 1"}};
  for (const auto& [change, cause] : cases) {
    const Outcome outcome = with_second_rank(change);
    EXPECT_EQ(outcome.status, 2);
    EXPECT_TRUE(Mentions(outcome.output, {cause}));
  }
  EXPECT_FALSE(std::filesystem::exists("runs"));
  EXPECT_EQ(with_second_rank("data.train.tensors.path=copy.st").status, 0);
}

}  // namespace
}  // namespace sluice

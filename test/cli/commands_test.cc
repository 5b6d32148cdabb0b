// What the commands print and leave behind, and how their processes behave.
#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <sstream>

#include "absl/strings/str_cat.h"
#include "test/cli/cli_fixture.h"
#include "test/comm/child_process.h"

namespace sluice {
namespace {

using CommandsTest = CliTest;

double Figure(const Outcome& outcome, const std::string& key) {
  EXPECT_EQ(outcome.status, 0) << outcome.output;
  return JsonValues(LastLine(outcome.output), key).at(0);
}

TEST_F(CommandsTest, ARunLeavesItsFilesAndItsJobRunsAgain) {
  const Outcome outcome = Sluice({"run", "job.yaml", "--trace", "--nproc_per_node=2", "--nnodes", "1",
                                  "--node_rank=0", "--master-addr", "127.0.0.1", "--set=seed=7"});
  ASSERT_EQ(outcome.status, 0) << outcome.output;
  EXPECT_TRUE(Mentions(outcome.output, {"2 ranks", "\nstep 3/3  epoch 2  loss ", "samples/s", " left\n"}));
  EXPECT_EQ(FilesOfRun("runs/job"), (Words{"checkpoints", "events.out.tfevents", "job.yaml", "logs",
                                           "metrics.jsonl", "model.safetensors", "trace.json"}));
  EXPECT_TRUE(Mentions(ReadBytes("runs/job/logs/rank0.INFO"), {"trained 3 steps"}));
  EXPECT_TRUE(Mentions(ReadBytes("runs/job/logs/rank1.INFO"), {"rank 1"}));
  EXPECT_TRUE(Mentions(ReadBytes("runs/job/trace.json"), {"traceEvents", "load", "compute"}));
  EXPECT_GT(Metric("runs/job", "step_ms").at(2), 0);

  ASSERT_EQ(chdir("runs/job"), 0);
  EXPECT_TRUE(Mentions(Sluice({"run", "job.yaml", "--out", "again"}).output, {"2 ranks"}));
  EXPECT_EQ(ReadBytes("again/model.safetensors"), ReadBytes("model.safetensors"));
  EXPECT_EQ(ReadBytes("again/job.yaml"), ReadBytes("job.yaml"));
}

TEST_F(CommandsTest, ATerminalGetsAProgressBar) {
  const int terminal = posix_openpt(O_RDWR | O_NOCTTY);
  if (terminal < 0 || unlockpt(terminal) != 0) GTEST_SKIP() << "there are no pseudo-terminals here";
  const int screen = open(ptsname(terminal), O_WRONLY | O_NOCTTY);
  ChildProcess run([&] {
    dup2(screen, STDOUT_FILENO);
    setenv("TERM", "xterm", /*replace=*/1);
    return Command({"run", "job.yaml"})();
  });
  close(screen);
  std::string shown;
  for (char letter = 0; read(terminal, &letter, 1) == 1;) shown += letter;
  close(terminal);
  EXPECT_EQ(run.Wait(), 0) << run.output();
  EXPECT_TRUE(Mentions(shown, {"\r\x1b[K[====", "=] step 3/3  epoch 2  loss ", " left", "\r\x1b[Ktime in all",
                               "\ntrained 3 steps"}));
}

TEST_F(CommandsTest, AKilledRankStopsAll) {
  for (const int victim : {0, 1}) {
    ChildProcess run(Command({"run", "job.yaml", "--overwrite", "--nproc-per-node=2", "--set=steps=1e9"}));
    ASSERT_TRUE(run.AwaitOutput("step 1/")) << run.output();
    const std::array<pid_t, 2> ranks = TwoRanksOf(run.pid());
    ASSERT_GT(ranks[victim], 0);
    kill(ranks[victim], SIGKILL);
    EXPECT_EQ(run.Wait(), 128 + SIGKILL);
    EXPECT_TRUE(Mentions(run.output(), {absl::StrCat("rank ", victim, " (pid ", ranks[victim]), "SIGKILL"}));
    EXPECT_TRUE(kill(ranks[1 - victim], 0) != 0 && errno == ESRCH);
  }
}

TEST_F(CommandsTest, RanksOfAnotherLauncherStartNoOthers) {
  const std::string sluice = start() + "/tools/cli/sluice";
  const Outcome outcome = Sluice({"launch", "--nproc-per-node", "3", "--", sluice, "launch", sluice, "run",
                                  "job.yaml", "--set", "launch.nproc_per_node=2"});
  EXPECT_EQ(outcome.status, 0);
  EXPECT_TRUE(Mentions(outcome.output, {"on 3 ranks"}));
}

TEST_F(CommandsTest, BenchEndsWithJsonAndWritesNothing) {
  for (const Words& words : {Words{"bench", "job.yaml", "--nproc-per-node=2"},
                             Words{"bench", "job.yaml", "--nproc-per-node=2", "--data-only"}}) {
    const Outcome outcome = Sluice(words);
    EXPECT_NEAR(Figure(outcome, "samples_per_s") * Figure(outcome, "step_ms") / 1000, 8, 0.01);
    EXPECT_EQ(Figure(outcome, "compile_ms") > 0, words.back() != "--data-only");
    EXPECT_GT(Figure(outcome, "peak_rss_mb"), 1);
  }
  EXPECT_EQ(ListFolder("."), (Words{"job.yaml", "train.st"}));
}

TEST_F(CommandsTest, ProfileAccountsForEachKernelOfThePlan) {
  // So that bench computes the gradients' norm, as a run always does.
  const std::string clipped = "--set=optimizer.clip_norm=1";
  const Outcome outcome = Sluice({"bench", "job.yaml", "--profile", clipped});
  EXPECT_GT(Figure(outcome, "step_ms"), 0);
  EXPECT_TRUE(Mentions(outcome.output, {"GFLOP/s", "of limit", "  matmul [8,", "The limit is "}));
  const size_t end = outcome.output.find("  all\n");
  ASSERT_NE(end, std::string::npos) << outcome.output;
  std::istringstream total(outcome.output.substr(outcome.output.rfind('\n', end)));
  double milliseconds = 0;
  std::string share;
  double calls = 0;
  total >> milliseconds >> share >> calls;
  EXPECT_GT(milliseconds, 0);
  EXPECT_EQ(share, "100.0%");
  EXPECT_EQ(calls, Figure(Sluice({"plan", "job.yaml", "--json", clipped}), "kernels"));
  EXPECT_TRUE(
      Mentions(Sluice({"bench", "job.yaml", "--profile", "--infer"}).output, {"  matmul [", "step_ms"}));
  EXPECT_EQ(Sluice({"bench", "job.yaml", "--profile", "--data-only"}).status, 2);
}

TEST_F(CommandsTest, PlanCountsWhatAStepNeeds) {
  const std::string job = start() + "/examples/resnet50.yaml";
  const Outcome one = Sluice({"plan", job, "--json"});
  const Outcome four = Sluice({"plan", job, "--json", "--ranks", "4"});
  EXPECT_EQ(Figure(one, "collectives"), 0);
  EXPECT_GT(Figure(four, "collectives"), 0);
  EXPECT_GT(Figure(four, "actors"), Figure(one, "actors"));
  EXPECT_LT(Figure(four, "peak_bytes"), Figure(one, "peak_bytes"));
  EXPECT_GT(Figure(four, "peak_bytes"), 25557032 * 4 * 2) << "torchvision's weights, and their momenta";
  EXPECT_GT(Figure(one, "predicted_step_ms"), 0);
  EXPECT_GT(Figure(Sluice({"plan", job, "--json", "--disable-pass", "fusion"}), "kernels"),
            Figure(one, "kernels"));

  EXPECT_TRUE(
      Mentions(Sluice({"plan", "job.yaml", "--dump-passes", "passes"}).output, {"memory", "kernels"}));
  EXPECT_GT(ListFolder("passes").size(), 3);
  EXPECT_TRUE(
      Mentions(Sluice({"plan", "job.yaml", "--kernels"}).output, {"Each step:", "matmul", "1 rank of"}));
}

// A step in bf16 on a GPU, which planning does not need.
Words GpuPlan(const std::string& model, const std::string& shape, int batch, const std::string& optimizer) {
  WriteBytes("gpu.yaml", absl::StrCat("{model: {", model, "}, data: {train: {synthetic: {shape: ", shape,
                                      "}}, batch: ", batch, "}, optimizer: {", optimizer,
                                      "}, steps: 1, device: cuda, precision: bf16}"));
  return {"plan", "gpu.yaml", "--json"};
}

TEST_F(CommandsTest, AGpusStepsMoveFewBytes) {
  const auto expect_gigabytes = [&](const Words& words, double least, double most) {
    const double moved = Figure(Sluice(words), "moved_bytes") / 1e9;
    EXPECT_GT(moved, least) << ReadBytes("gpu.yaml");
    EXPECT_LT(moved, most) << ReadBytes("gpu.yaml");
  };
  // At least the convolutions' results, or the logits, are written, and read twice.
  expect_gigabytes(
      GpuPlan("resnet: {depth: 50, classes: 1000}", "[3, 224, 224]", 256, "sgd: {lr: 0.1, momentum: 0.9}"),
      17, 80);
  expect_gigabytes(GpuPlan("gpt2: {dropout: 0.1}", "[1024]", 16, "adamw: {lr: 1e-4}"), 4.9, 50);
}

TEST_F(CommandsTest, PlanNamesAttentionThatSomeGpusRunWithoutTensorCores) {
  const auto plan = [&](const std::string& family, const std::string& dropout, const std::string& shape) {
    const Outcome outcome = Sluice(
        GpuPlan(absl::StrCat(family, ": {layers: 1, heads: 2, width: 64, vocab: 64, dropout: ", dropout, "}"),
                shape, 2, "sgd: {lr: 0.1}"));
    EXPECT_EQ(outcome.status, 0) << outcome.output;
    return outcome.output;
  };
  EXPECT_FALSE(Mentions(plan("bert", "0", "[128]"), {"no tensor cores for attention"}));
  EXPECT_TRUE(Mentions(plan("bert", "0", "[192]"), {"no tensor cores for attention_grad", "on sm_90"}));
  EXPECT_TRUE(Mentions(plan("gpt2", "0.1", "[128]"), {"no tensor cores for attention", "after sm_90"}));
}

TEST_F(CommandsTest, PlanExplainsALayoutOrBlamesItsKey) {
  const Outcome outcome = Sluice({"plan", "job.yaml", "--ranks=4", "--json", "--set",
                                  "parallel={pipeline: 2, micro_batches: 2, shard: optimizer}"});
  EXPECT_EQ(Figure(outcome, "data"), 2);
  EXPECT_GT(Figure(outcome, "bubble"), 0);
  EXPECT_GT(Figure(outcome, "sent_bytes"), 0);
  EXPECT_TRUE(Mentions(outcome.output, {"\"shard\": \"optimizer\", \"recompute\": false", "stage 1"}));
  for (const std::string key : {"parallel.tensor", "parallel.pipeline", "parallel.micro_batches"}) {
    const Outcome refusal = Sluice({"plan", "job.yaml", "--ranks=4", "--set", key + "=3"});
    EXPECT_EQ(refusal.status, 2);
    EXPECT_TRUE(Mentions(refusal.output, {": " + key + ": ", "nearest layout that works"}));
  }
}

TEST_F(CommandsTest, AutoSaysWhatItChoseAndItsJobChoosesAgain) {
  EXPECT_TRUE(
      Mentions(Train("out", 2, {"parallel={auto: true, recompute: false}"}).output, {"auto chose {"}));
  const std::string job = ReadBytes("out/job.yaml");
  EXPECT_TRUE(
      Mentions(job, {"recompute: false", "sync_batch_norm: false", "gradient_traffic: f32", "auto: true"}));
  EXPECT_FALSE(Mentions(job, {"micro_batches"}));
  EXPECT_TRUE(Mentions(Sluice({"bench", "out/job.yaml"}).output, {"auto chose {"}));
}

TEST_F(CommandsTest, DoctorTestsCollectivesAndCalibratesThePlanner) {
  const auto with_own_cache = [&](const Words& words) {
    ChildProcess process([&] {
      setenv("SLUICE_CACHE", here().c_str(), /*replace=*/1);
      return Command(words)();
    });
    return Outcome{process.Wait(), process.output()};
  };
  const Words plan = {"plan", "job.yaml", "--ranks=2", "--json", "--set=threads=1"};
  const Outcome before = with_own_cache(plan);
  EXPECT_TRUE(Mentions(with_own_cache({"doctor", "--nproc-per-node=1"}).output, {"not tested", "none yet"}));
  const Outcome doctor = with_own_cache({"doctor", "--calibrate", "--threads=1"});
  ASSERT_EQ(doctor.status, 0) << doctor.output;
  EXPECT_TRUE(Mentions(doctor.output, {"rank 1 ", "oneDNN 3.", "UCC 1.", "2 ranks is correct", "GFLOP/s",
                                       "saved in", "none is visible", "no problems"}));
  const Outcome after = with_own_cache(plan);
  EXPECT_TRUE(
      Mentions(after.output, {"calibrated rates in " + here() + "/rates/" + ListFolder("rates").at(0)}));
  EXPECT_NE(Figure(after, "predicted_step_ms"), Figure(before, "predicted_step_ms"));

  EXPECT_EQ(Sluice({"doctor", "job.yaml"}).status, 2);
  EXPECT_EQ(Sluice({"doctor", "--device=gpu"}).status, 2);
  const Outcome no_gpu = Sluice({"doctor", "--device=cuda"});
  EXPECT_EQ(no_gpu.status, 2) << no_gpu.output;
  EXPECT_FALSE(Mentions(no_gpu.output, {"no problems"}));
}

TEST_F(CommandsTest, TheCppExampleLearnsOnTwoRanks) {
  const Outcome outcome = Sluice({"launch", "--nproc-per-node", "2", "--", start() + "/examples/train_mlp"});
  ASSERT_EQ(outcome.status, 0) << outcome.output;
  const std::string last = LastLine(outcome.output);
  ASSERT_TRUE(Mentions(last, {"ranks 2  accuracy "}));
  EXPECT_GT(std::stod(last.substr(last.rfind(' '))), 0.95);
}

TEST_F(CommandsTest, TheGenerativeExamplesTrainAndDraw) {
  for (const std::string set : {"train", "t10k"}) {
    WriteBytes(set + "-images-idx3-ubyte.gz", IdxBytes({64, 28, 28}, std::string(size_t{64} * 28 * 28, 'x')));
    WriteBytes(set + "-labels-idx1-ubyte.gz", IdxBytes({64}, std::string(64, 0)));
  }
  for (const std::string name : {"gan", "diffusion"}) {
    const Outcome outcome =
        Sluice({"launch", "--nproc-per-node", "2", "--", start() + "/examples/" + name, ".", name, "12"});
    ASSERT_EQ(outcome.status, 0) << outcome.output;
    const std::vector<double> losses = JsonValues(ReadBytes(name + "/metrics.jsonl"), "loss");
    EXPECT_LT(losses.at(11), losses.at(0)) << name;
    EXPECT_TRUE(ReadBytes(name + "/samples.png").starts_with("\x89PNG"));
  }
}

}  // namespace
}  // namespace sluice

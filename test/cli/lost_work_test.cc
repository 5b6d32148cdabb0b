// With default settings, a run loses no work and harms no file.
#include <sys/resource.h>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <thread>

#include "absl/strings/str_cat.h"
#include "job/checkpoint/manifest.h"
#include "job/train/save_clock.h"
#include "test/cli/cli_fixture.h"
#include "test/comm/child_process.h"

namespace sluice {
namespace {

namespace fs = std::filesystem;

// In place, as cp does.
void ChangeLastByte(const std::string& path) {
  std::fstream file(path, std::ios::in | std::ios::out | std::ios::binary);
  file.seekg(-1, std::ios::end);
  const int old = file.peek();
  file.seekp(-1, std::ios::end);
  file.put(old == 0 ? 1 : 0);
}

class LostWorkTest : public CliTest {
 protected:
  static int64_t NewestStep() {
    int64_t newest = 0;
    std::error_code error;
    for (const fs::path& path : fs::directory_iterator("out/checkpoints", error)) {
      if (!path.has_extension())
        newest = std::max<int64_t>(newest, std::stoll(path.filename().string().substr(5)));
    }
    return newest;
  }

  // The bytes of the outputs for train.st, and what was printed.
  std::pair<std::string, std::string> Infer(const std::string& weights) const {
    const Outcome outcome =
        Sluice({"infer", "job.yaml", "--input=train.st", "--output=y.st", "--set=model.weights=" + weights});
    EXPECT_EQ(outcome.status, 0) << outcome.output;
    return {ReadBytes("y.st"), outcome.output};
  }

  // Each rank is a shell, which runs `script` and then becomes the command.
  Outcome OnTwoRanks(const std::string& script, const Words& words) const {
    return Sluice(Plus({"launch", "--nproc-per-node=2", "--", "/bin/sh", "-c", script + R"(; exec "$0" "$@")",
                        start() + "/tools/cli/sluice"},
                       words));
  }
};

TEST(SaveClock, AKillLosesLittleAndSavingCostsLittle) {
  // A save that is dropped never ends.
  for (const double save_seconds : {0.01, 1.0, 60.0, HUGE_VAL}) {
    int saves = 0;
    for (double now = 0; now < 86400; ++saves) {
      const double interval = SecondsBetweenSaves(now, saves == 0 ? 0 : save_seconds);
      EXPECT_LE(interval, save_seconds < 0.1 ? std::clamp(now / 4, 5.0, 300.0) : 300);
      EXPECT_GE(interval, saves == 0 ? 5 : std::min(50 * save_seconds, 300.0));
      now += interval;
    }
    EXPECT_LT(saves, 86400 / 300 + 30);
  }
}

TEST_F(LostWorkTest, AKilledRunGoesOnFromASaveByTheClock) {
  ChildProcess run(Command(RunWords("out", 2, {"steps=1e9", "model.mlp.widths=[4, 1024, 1024, 3]"})));
  ASSERT_TRUE(run.AwaitOutput("step 1/")) << run.output();
  for (int tries = 0; tries < 6000 && NewestStep() == 0; ++tries)
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  kill(TwoRanksOf(run.pid())[1], SIGKILL);
  run.Wait();
  const int64_t step = NewestStep();
  ASSERT_GT(step, 0) << run.output();
  const Words job = {absl::StrCat("steps=", step + 2), "model.mlp.widths=[4, 1024, 1024, 3]", "--resume"};
  EXPECT_TRUE(Mentions(Train("out", 2, job).output, {"trained 2 steps"}));
  EXPECT_EQ(Metric("out", "step").size(), step + 2);
}

TEST_F(LostWorkTest, AFinishedRunCanBeExtendedUnlessSavingIsOff) {
  Train("out", 1);
  Train("out", 1, {"--resume", "steps=6"});
  Train("whole", 1, {"steps=6", "checkpoint.keep=0"});
  ExpectSameRun("out", "whole");
  EXPECT_FALSE(fs::exists("whole/checkpoints"));
}

TEST_F(LostWorkTest, AChangedFileStopsTheRunWhichSavesTheStepsBefore) {
  WriteBytes("text", std::string(401, 1));
  const Words gpt2 = {"model.gpt2={layers: 1, heads: 1, width: 4, context: 4, vocab: 3}",
                      "data.train={tokens: {path: text, format: bytes}}"};
  for (const auto& [path, job] :
       {std::pair("train.st", Words{"parallel.pipeline=2"}), std::pair("text", gpt2)}) {
    const std::string bytes = ReadBytes(path);
    ChildProcess run(Command(RunWords("out", 2, Plus(job, {"steps=1e9", "--overwrite"}))));
    ASSERT_TRUE(run.AwaitOutput("step 1/")) << run.output();
    ChangeLastByte(path);
    EXPECT_EQ(run.Wait(), 2);
    EXPECT_TRUE(Mentions(run.output(), {absl::StrCat(path, " changed while in use"), "newest checkpoint"}));
    const int64_t step = NewestStep();
    EXPECT_EQ(Metric("out", "step").size(), step);

    const Words longer = Plus(job, {absl::StrCat("steps=", step + 2)});
    WriteBytes(path, bytes);
    EXPECT_FALSE(Mentions(Train("out", 2, Plus(longer, {"--resume"})).output, {"data.train"}));
    Train("whole", 2, Plus(longer, {"--overwrite"}));
    ExpectSameRun("out", "whole");
  }
}

TEST_F(LostWorkTest, AResumeNoticesAChangeInTheLastSampleAndARestartRefusesIt) {
  WriteBytes("x.idx", IdxBytes({64, 2, 2}, std::string(256, 1)));
  WriteBytes("y.idx", IdxBytes({64}, std::string(64, 1)));
  for (const auto& [path, source] : {std::pair("train.st", "{tensors: {path: train.st}}"),
                                     std::pair("y.idx", "{idx: {images: x.idx, labels: y.idx}}")}) {
    const auto run = [&](const std::string& launch, const char* flag) {
      return OnTwoRanks(
          "export SLUICE_LAUNCH_ID=" + launch,
          RunWords("out", 2, {absl::StrCat("data.train=", source), "data.shuffle=false", flag}));
    };
    ASSERT_EQ(run(path, "--overwrite").status, 0);
    ChangeLastByte(path);
    EXPECT_TRUE(Mentions(run(path, "--overwrite").output, {"the samples have changed since out/"}));
    EXPECT_TRUE(Mentions(run("another", "--resume").output, {"note: data.train.contents has changed"}));
  }
}

TEST_F(LostWorkTest, AnElasticRestartWithoutRankZerosNodeResumes) {
  const Words words = {"run", "job.yaml", "--out=out", "--overwrite"};
  const auto on_node = [](const std::string& node) {
    return absl::StrCat("export TORCHELASTIC_ERROR_FILE=/logs/id_", node, "/attempt_0/0/error.json");
  };
  ASSERT_EQ(OnTwoRanks(on_node("$RANK"), words).status, 0);
  // Node 1 alone; then a new node 7 as rank 0, beside node 0, which is back.
  for (const char* node : {"1", "$((7 - 7 * RANK))"})
    EXPECT_TRUE(Mentions(OnTwoRanks(on_node(node), words).output, {"resuming from out/checkpoints/step-3"}));
  EXPECT_TRUE(Mentions(OnTwoRanks(on_node("9"), words).output, {"trained 3 steps"}));
}

TEST_F(LostWorkTest, RanksThatShareNoFolderAreRefusedBeforeTheFirstStep) {
  const Words words = {"run", here() + "/job.yaml"};
  const std::string apart = "mkdir -p node$RANK; cd node$RANK";
  const Outcome outcome = OnTwoRanks(apart, words);
  EXPECT_EQ(outcome.status, 2);
  EXPECT_TRUE(Mentions(outcome.output, {"rank 1 does not see rank 0's folder at runs/job"}));
  EXPECT_EQ(ListFolder("node0"), Words());
  EXPECT_EQ(OnTwoRanks(apart, Plus(words, {"--set=checkpoint.keep=0"})).status, 0);
}

TEST_F(LostWorkTest, ARunWhoseFolderWasReplacedStops) {
  for (const char* saves : {"checkpoint={}", "checkpoint={every: 1, keep: 1}"}) {
    ChildProcess first(Command(RunWords("out", 2, {"steps=1e9", "--overwrite", saves})));
    ASSERT_TRUE(first.AwaitOutput("step 1/")) << first.output();
    const std::array<pid_t, 2> ranks = TwoRanksOf(first.pid());
    for (const pid_t rank : ranks) kill(rank, SIGSTOP);
    fs::rename("out", absl::StrCat("moved ", saves));
    Train("out", 1, {"seed=5"});
    const std::string model = ReadBytes("out/model.safetensors");
    for (const pid_t rank : ranks) kill(rank, SIGCONT);
    EXPECT_NE(first.Wait(), 0);
    EXPECT_TRUE(Mentions(first.output(), {"out/"}));
    EXPECT_EQ(ReadBytes("out/model.safetensors"), model);
    EXPECT_EQ(NewestStep(), 3);
    EXPECT_EQ(Metric("out", "step").size(), 3);
  }
}

TEST_F(LostWorkTest, AnExtendedRunsFolderServesItsNewestWeights) {
  const Words job = {"parallel.shard=parameters"};
  Train("out", 2, job);
  const std::string first_model = ReadBytes("out/model.safetensors");
  const std::string first = Infer("out").first;
  EXPECT_EQ(Infer("out/checkpoints/step-3").first, first);

  ChildProcess run(Command(RunWords("out", 2, Plus(job, {"--resume", "steps=1e9"}))));
  ASSERT_TRUE(run.AwaitOutput("step 4/")) << run.output();
  kill(run.pid(), SIGTERM);
  run.Wait();
  EXPECT_FALSE(fs::exists("out/model.safetensors"));
  EXPECT_EQ(ReadBytes("out/previous_model.safetensors"), first_model);
  const int64_t step = NewestStep();
  Train("whole", 2, Plus(job, {absl::StrCat("steps=", step)}));
  const std::string expected = Infer("whole").first;
  ASSERT_NE(expected, first);
  const auto [newest, printed] = Infer("out");
  EXPECT_EQ(newest, expected);
  EXPECT_TRUE(Mentions(printed, {absl::StrCat("checkpoints/step-", step)}));
  // As the first release left such a folder.
  fs::rename("out/previous_model.safetensors", "out/model.safetensors");
  const std::string manifest_path = absl::StrCat("out/checkpoints/step-", step, "/manifest.txt");
  checkpoint::Manifest manifest = checkpoint::ParseManifest(ReadBytes(manifest_path)).value();
  ASSERT_EQ(manifest.notes.erase("previous model"), 1);
  WriteBytes(manifest_path, checkpoint::FormatManifest(manifest));
  EXPECT_EQ(Infer("out").first, expected);
  // And as a copy of it may be.
  const fs::file_time_type written = fs::last_write_time("out/model.safetensors");
  fs::last_write_time("out/model.safetensors", fs::file_time_type::clock::now());
  EXPECT_TRUE(Mentions(Sluice(RunWords("refused", 1, {"model.weights=out"})).output,
                       {"out/model.safetensors does not hold the weights", absl::StrCat("step-", step)}));
  fs::last_write_time("out/model.safetensors", written);

  Train("tuned", 1, {"model.weights=out", "steps=0"});
  EXPECT_EQ(ReadBytes("tuned/model.safetensors"), ReadBytes("whole/model.safetensors"));
  EXPECT_TRUE(Mentions(Sluice(RunWords("out", 1, {"--overwrite", "model.weights=out/checkpoints"})).output,
                       {"own input"}));
}

TEST_F(LostWorkTest, AFinishedRunsFolderServesItsModelWhateverBecameOfItsCheckpoints) {
  Train("out", 1, {"checkpoint.every=1"});
  const std::string expected = Infer("out/model.safetensors").first;
  WriteBytes("out/checkpoints/step-3/manifest.txt", "damaged");
  EXPECT_EQ(Infer("out").first, expected);
  fs::remove_all("out/checkpoints/step-3");
  ASSERT_TRUE(fs::exists("out/checkpoints/step-2"));
  EXPECT_EQ(Infer("out").first, expected);
}

TEST_F(LostWorkTest, TheJobFileThatWasGivenIsNeverReplaced) {
  const Outcome outcome = Sluice(RunWords(".", 1, {"--overwrite"}));
  EXPECT_EQ(outcome.status, 2);
  EXPECT_TRUE(Mentions(outcome.output, {"own input, job.yaml"}));
  EXPECT_EQ(ReadBytes("job.yaml"), kJob);

  Train("out", 1);
  const std::string edited = ReadBytes("out/job.yaml") + "# My notes.\n";
  WriteBytes("out/job.yaml", edited);
  EXPECT_EQ(Sluice({"run", "out/job.yaml", "--out=out", "--resume", "--set=steps=5"}).status, 0);
  EXPECT_EQ(ReadBytes("out/job.yaml"), edited);
}

TEST_F(LostWorkTest, AResultThatCannotBePrintedIsAFailure) {
  for (const Words& words : {Words{"plan", "job.yaml", "--json"}, Words{"bench", "job.yaml"}}) {
    ChildProcess process(
        [&] { return std::freopen("/dev/full", "w", stdout) == nullptr ? 0 : Command(words)(); });
    EXPECT_EQ(process.Wait(), 1);
    EXPECT_TRUE(Mentions(process.output(), {"cannot write to stdout"}));
  }
}

TEST_F(LostWorkTest, MicroBatchesNeedNotDivideASetThatIsSmallerThanTheBatch) {
  WriteSamples("train.st", 5);
  Train("out", 1, {"data.drop_last=false", "parallel.micro_batches=2"});
  Train("whole", 1, {"data.drop_last=false"});
  EXPECT_NEAR(Metric("out", "loss").at(2), Metric("whole", "loss").at(2), 1e-6);
  EXPECT_TRUE(Mentions(Sluice(RunWords("no", 1, {"data.drop_last=false", "parallel.micro_batches=3"})).output,
                       {"must divide the batch, which is 8"}));
}

// 48 layers of 1 MiB over four stages. The limit leaves no room for a second copy of a stage.
TEST_F(LostWorkTest, ThePlanCountsSavingAndAJobWithoutRoomForACopyStillSaves) {
  std::string widths = "--set=model.mlp.widths=[4";
  for (int layer = 0; layer <= 48; ++layer) widths += ", 512";
  const Words job = {"job.yaml", widths + ", 3]", "--set=optimizer={sgd: {}}", "--set=parallel.pipeline=4"};
  const auto planned = [&](const char* limit, const char* key) {
    const Outcome outcome = Sluice(Plus(Plus({"plan"}, job), {"--ranks=4", "--json", limit}));
    return JsonValues(LastLine(outcome.output), key).at(0) / (1 << 20);
  };
  const char* tight = "--set=parallel.memory_limit=20MiB";
  EXPECT_GT(planned("--set=parallel.memory_limit=1GiB", "saving_bytes"), 12);
  EXPECT_GE(planned(tight, "saving_bytes"), 1);
  EXPECT_LE(planned(tight, "peak_bytes"), 20);

  const auto peak_megabytes = [&](const Words& words) {
    ChildProcess parent([&] {
      const Outcome outcome = Sluice(Plus(Plus(Plus({"run"}, job), {tight, "--nproc-per-node=4"}), words));
      rusage usage{};
      getrusage(RUSAGE_CHILDREN, &usage);
      std::printf("%ld %s", outcome.status == 0 ? usage.ru_maxrss / 1024 : 0, outcome.output.c_str());
      return std::fflush(stdout);
    });
    parent.Wait();
    EXPECT_GT(std::stoi(parent.output()), 0) << parent.output();
    return std::stoi(parent.output());
  };
  // A rank that held the model would pass this, even without its own stage.
  const int most = peak_megabytes({"--out=empty", "--set=model.mlp.widths=[4, 4, 4, 4, 3]"}) + 48;
  EXPECT_LT(peak_megabytes({"--out=out"}), most);
  // The kernel's cache of the file counts as resident too, for the 12 layers that a stage reads.
  EXPECT_LT(peak_megabytes({"--out=copy", "--set=model.weights=out/checkpoints/step-3", "--set=steps=0"}),
            most + 12);
  EXPECT_TRUE(ReadBytes("copy/model.safetensors") == ReadBytes("out/model.safetensors"));
}

}  // namespace
}  // namespace sluice

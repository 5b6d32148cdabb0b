// `checkpoint` and `--resume`. The expected result is always that of a run which was left alone.
#include <csignal>
#include <filesystem>
#include <regex>

#include "absl/crc/crc32c.h"
#include "absl/strings/str_cat.h"
#include "test/cli/cli_fixture.h"
#include "test/comm/child_process.h"

namespace sluice {
namespace {

namespace fs = std::filesystem;

// A Protobuf field of under 128 bytes.
std::string Field(int number, const std::string& bytes) {
  return std::string{static_cast<char>(number << 3 | 2), static_cast<char>(bytes.size())} + bytes;
}

std::string Number(int number, char value) { return {static_cast<char>(number << 3), value}; }

// A model of y = op(x w), where each byte of the 4 by 3 matrix w is `fill`.
std::string OnnxLayer(const std::string& op, const std::string& product, char fill) {
  const auto port = [](const std::string& name) { return Field(1, name) + Field(2, Field(1, Number(1, 1))); };
  const std::string nodes = Field(1, Field(1, "x") + Field(1, "w") + Field(2, product) + Field(4, "MatMul")) +
                            Field(1, Field(1, product) + Field(2, "y") + Field(4, op));
  const std::string weight =
      Number(1, 4) + Number(1, 3) + Number(2, 1) + Field(8, "w") + Field(9, std::string(48, fill));
  // The parts of a message that comes twice are merged.
  return Field(7, nodes) + Field(7, Field(5, weight) + Field(11, port("x")) + Field(12, port("y"))) +
         Field(8, Number(2, 17));
}

class ResumeTest : public CliTest {
 protected:
  testing::AssertionResult RefusesResume(const Words& overrides,
                                         std::initializer_list<std::string_view> parts) const {
    const std::string before = ReadBytes("out/metrics.jsonl") + ReadBytes("out/job.yaml");
    const Outcome outcome = Sluice(RunWords("out", 1, Plus(overrides, {"--resume"})));
    EXPECT_EQ(outcome.status, 2) << outcome.output;
    EXPECT_EQ(ReadBytes("out/metrics.jsonl") + ReadBytes("out/job.yaml"), before);
    return Mentions(outcome.output, parts);
  }

  // An epoch has 6 steps, the last of them short.
  static Words SmallGpt2() {
    std::string text;
    for (int i = 0; i < 4 * 22 + 1; ++i) text += static_cast<char>(i * i % 13);
    WriteBytes("text", text);
    return {"model.gpt2={layers: 1, heads: 2, width: 4, context: 4, vocab: 13, dropout: 0.2}",
            "data={train: {tokens: {path: text, format: bytes}}, batch: 4, drop_last: false}",
            "optimizer={adamw: {lr: 0.01}}"};
  }
};

TEST_F(ResumeTest, SevenStepsAndThirteenAreTwenty) {
  const Words job = Plus(SmallGpt2(), {"data.eval.tokens={path: text, format: bytes}", "eval_every=5",
                                       "checkpoint.every=5", "steps=20"});
  Train("whole", 2, job);
  EXPECT_EQ(ListFolder("whole/checkpoints"), (Words{"step-15", "step-20"}));
  Train("out", 2, Plus(job, {"steps=7"}));
  EXPECT_TRUE(Mentions(Train("out", 2, Plus(job, {"--resume"})).output,
                       {"resuming from out/checkpoints/step-7\n", "trained 13 steps"}));
  // The first run's last evaluation is all that tells them apart.
  const std::string rows = ReadBytes("out/metrics.jsonl");
  const std::regex evaluation(R"(\{"step": 7, "eval_loss".*\n)");
  EXPECT_TRUE(std::regex_search(rows, evaluation));
  WriteBytes("out/metrics.jsonl", std::regex_replace(rows, evaluation, ""));
  ExpectSameRun("out", "whole");
}

TEST_F(ResumeTest, AnyLayoutFollowsTheLosses) {
  Train("whole", 2, {"steps=12"});
  Train("out", 2, {"checkpoint.keep=1"});
  Train("out", 1, {"--resume", "steps=6"});
  Train("out", 3, {"--resume", "steps=9"});
  Train("out", 2, {"--resume", "steps=12", "parallel={pipeline: 2, micro_batches: 2}"});
  const std::vector<double> expected = Metric("whole", "loss");
  const std::vector<double> losses = Metric("out", "loss");
  ASSERT_EQ(losses.size(), 12);
  for (size_t i = 0; i < losses.size(); ++i) EXPECT_NEAR(losses[i], expected.at(i), 1e-4) << "at " << i;
}

TEST_F(ResumeTest, Bf16GradientTrafficResumesExactlyOrSaysThatItChanged) {
  const std::string bf16 = "parallel.gradient_traffic=bf16";
  Train("f32", 2, {"steps=6"});
  Train("whole", 2, {bf16, "steps=6"});
  Train("out", 2, {bf16, "steps=3", "checkpoint.keep=1"});
  Train("out", 2, {bf16, "--resume", "steps=6", "checkpoint.keep=1"});
  const std::vector<double> losses = Metric("whole", "loss");
  EXPECT_EQ(Metric("out", "loss"), losses);
  EXPECT_NE(Metric("f32", "loss"), losses);
  EXPECT_NEAR(Metric("f32", "loss").at(5), losses.at(5), 1e-2);
  EXPECT_TRUE(Mentions(Train("out", 2, {"--resume", "steps=7"}).output,
                       {"parallel.gradient_traffic has changed from bf16 to f32"}));
}

TEST_F(ResumeTest, TheScheduleGoesOnOrSaysThatItChanged) {
  const std::string cosine = "optimizer.schedule.cosine={warmup_steps: 10, total_steps: 100}";
  Train("out", 1, {cosine, "checkpoint.keep=1", "steps=30"});
  EXPECT_FALSE(Mentions(Train("out", 1, {cosine, "--resume", "steps=56"}).output, {"cosine"}));
  EXPECT_NEAR(Metric("out", "lr").at(55), 0.05, 1e-7);
  EXPECT_TRUE(Mentions(
      Train("out", 1, {"optimizer.schedule.cosine={}", "optimizer.sgd.lr=0.2", "--resume", "steps=60"})
          .output,
      {"optimizer.sgd.lr has changed from 0.1 to 0.2", "from 56 to 60, and the cosine schedule's length"}));
}

TEST_F(ResumeTest, ADamagedCheckpointAndATornRowAreLeftBehind) {
  const Words job = {"checkpoint.every=2", "data.eval.tensors.path=train.st", "epochs=3"};
  Train("whole", 1, job);
  fs::copy("whole", "out", fs::copy_options::recursive);
  fs::remove("out/model.safetensors");
  for (const fs::path& file : fs::directory_iterator("out/checkpoints/step-6")) {
    std::string bytes = ReadBytes(file);
    bytes.back() ^= file.extension() == ".safetensors" ? 1 : 0;
    WriteBytes(file, bytes);
  }
  const std::string rows = ReadBytes("out/metrics.jsonl");
  WriteBytes("out/metrics.jsonl", rows.substr(0, rows.find("\"step\": 5") + 5));
  WriteBytes("out/model.safetensors.123-0.tmp", "half");
  EXPECT_TRUE(Mentions(Train("out", 1, Plus(job, {"--resume"})).output,
                       {"skipped out/checkpoints/step-6: ", "resuming from out/checkpoints/step-4"}));
  ExpectSameRun("out", "whole");
  EXPECT_EQ(FilesOfRun("out"), FilesOfRun("whole"));
}

TEST_F(ResumeTest, WithoutACheckpointItStartsFromNothing) {
  EXPECT_TRUE(Mentions(Train("new", 1, {"--resume"}).output, {"no checkpoint in new", "from step 0"}));
  WriteBytes("out/metrics.jsonl", "{\"step\": 1, \"loss\": 7}\n{\"st");
  WriteBytes("out/checkpoints/step-1.tmp/half", "");
  Train("out", 1, {"--resume"});
  ExpectSameRun("out", "new");
  EXPECT_EQ(Sluice(RunWords(".", 1, {"--resume"})).status, 2);
  EXPECT_EQ(ReadBytes("job.yaml"), kJob);
}

TEST_F(ResumeTest, AFinishedRunComesToNoHarm) {
  for (const Words& saves : {Words{}, Words{"checkpoint.keep=0"}}) {
    const Words job = Plus(saves, {"data.eval.tensors.path=train.st"});
    Train("out", 1, Plus(job, {"--overwrite"}));
    const std::string results = ReadBytes("out/metrics.jsonl") + ReadBytes("out/model.safetensors");
    EXPECT_TRUE(Mentions(Train("out", 1, Plus(job, {"--resume"})).output,
                         {saves.empty() ? "trained 0 steps" : "has finished already"}));
    EXPECT_EQ(ReadBytes("out/metrics.jsonl") + ReadBytes("out/model.safetensors"), results);
  }
  EXPECT_TRUE(RefusesResume({"steps=5"}, {"steps has changed from 3 to 5", "left no checkpoint"}));
}

TEST_F(ResumeTest, AModelWithoutACheckpointIsNeverReplaced) {
  Train("out", 1, {"epochs=1", "checkpoint.keep=0"});
  WriteSamples("more.st", 40);
  EXPECT_TRUE(RefusesResume({"epochs=1", "data.train.tensors.path=more.st"}, {"at step 5", "no checkpoint"}));
  EXPECT_TRUE(RefusesResume({"epochs=1", "data.eval.tensors.path=more.st"}, {"evaluation", "no checkpoint"}));
}

TEST_F(ResumeTest, AnotherOnnxGraphIsRefusedButOtherFirstWeightsAreNot) {
  const Words job = {"model.onnx.path=net.onnx", "checkpoint.keep=1"};
  WriteBytes("net.onnx", OnnxLayer("Relu", "hidden", 1));
  Train("out", 1, job);
  WriteBytes("net.onnx", OnnxLayer("Tanh", "hidden", 1));
  EXPECT_TRUE(RefusesResume(job, {"model.onnx.graph is hash ", "but hash f6be9c43c8d0fd0e"}));
  WriteBytes("net.onnx", OnnxLayer("Relu", "renamed", 2));
  Train("out", 1, Plus(job, {"--resume"}));
}

TEST_F(ResumeTest, KeysOfOtherReleasesAreNotCompared) {
  Train("out", 1, {"checkpoint.keep=1", "seed=3"});
  const std::string path = "out/checkpoints/step-3/manifest.txt";
  std::string manifest =
      std::regex_replace(ReadBytes(path), std::regex("note\tseed\t"), "note\tseed_of_old\t");
  ASSERT_TRUE(Mentions(manifest, {"seed_of_old"}));
  manifest.resize(manifest.rfind("crc32c\t"));
  const auto crc = static_cast<uint32_t>(absl::ComputeCrc32c(manifest));
  WriteBytes(path, absl::StrCat(manifest, "crc32c\t", absl::Hex(crc, absl::kZeroPad8), "\n"));
  EXPECT_TRUE(RefusesResume({"seed=3", "class_axis=1"}, {"class_axis is 1 here, but not set"}));
  EXPECT_TRUE(Mentions(Train("out", 1, {"--resume", "seed=3"}).output, {"resuming from"}));
}

TEST_F(ResumeTest, AnotherJobIsRefusedWithTheDifference) {
  Train("out", 1, {"checkpoint.keep=1"});
  WriteSamples("more.st", 22);
  const std::pair<std::string, std::string_view> cases[] = {
      {"seed=1", "seed is 1 here, but 0 in out/checkpoints/step-3"},
      {"data.batch=4", "data.batch is 4 here, but 8"},
      {"data.shuffle=false", "data.shuffle is false here, but true"},
      {"data.train.tensors.path=more.st", "data.train.samples is 22 here, but 21"},
      {"model.mlp.widths=[4, 6, 3]", "model.mlp.widths is [4, 6, 3] here, but [4, 5, 3]"},
      {"optimizer.adamw={}", "optimizer is adamw here, but sgd"},
      {"steps=2", "ends at step 2, but out/checkpoints/step-3"}};
  for (const auto& [change, cause] : cases) EXPECT_TRUE(RefusesResume({change}, {cause}));

  fs::rename("train.st", "moved.st");
  EXPECT_FALSE(Mentions(Train("out", 1, {"--resume", "data.train.tensors.path=moved.st", "threads=1"}).output,
                        {"note:"}));
  Save("other.st", {{"input", Tensor(DType::kF32, {21, 4})}, {"target", Tensor(DType::kI64, {21})}});
  EXPECT_TRUE(Mentions(Train("out", 1, {"--resume", "data.train.tensors.path=other.st"}).output,
                       {"data.train.values has changed"}));
}

TEST_F(ResumeTest, FirstWeightsAreNotNeededAgainButTheirNamesLast) {
  Train("start", 1, Plus(SmallGpt2(), {"steps=0", "seed=5"}));
  Tensors bare;
  for (const auto& [name, tensor] : WeightsOf("start")) {
    if (name.starts_with("transformer.")) bare[name.substr(name.find('.') + 1)] = tensor;
  }
  Save("bare.st", bare);
  const Words job = Plus(SmallGpt2(), {"model.weights=bare.st", "checkpoint.keep=1"});
  Train("whole", 1, job);
  Train("out", 1, Plus(job, {"steps=1"}));
  fs::remove("bare.st");
  Train("out", 1, Plus(job, {"--resume"}));
  ExpectSameRun("out", "whole");
  EXPECT_TRUE(WeightsOf("out").contains("wte.weight"));
}

TEST_F(ResumeTest, CheckpointsCountAsARunUntilOverwritten) {
  Train("first", 1, {"checkpoint.every=1"});
  for (const char* file : {"mine.pt", "step-1_notes/a", "step-4-best/a", "step-3.tmp/a", "step-2.old/a"})
    WriteBytes(absl::StrCat("out/checkpoints/", file), "");
  fs::rename("first/checkpoints/step-3", "out/checkpoints/step-3");
  EXPECT_TRUE(Mentions(Sluice(RunWords("out", 1)).output, {"step-3 exists already", "--resume"}));
  Train("out", 1, {"--overwrite", "checkpoint.keep=5", "steps=1"});
  EXPECT_EQ(ListFolder("out/checkpoints"), (Words{"mine.pt", "step-1", "step-1_notes", "step-4-best"}));
}

TEST_F(ResumeTest, OneRunAtATimeHasAFolder) {
  ChildProcess first(Command(RunWords("out", 1, {"steps=1e9"})));
  ASSERT_TRUE(first.AwaitOutput("step 1/")) << first.output();
  ChildProcess resumes(Command(RunWords("out", 1, {"--resume"})));
  ChildProcess overwrites(Command(RunWords("out", 1, {"--overwrite"})));
  for (ChildProcess* second : {&resumes, &overwrites}) {
    EXPECT_EQ(second->Wait(), 2);
    EXPECT_TRUE(Mentions(second->output(), {"another run is writing out/"}));
  }
  kill(first.pid(), SIGKILL);
  Train("out", 1, {"--resume"});
  EXPECT_EQ(Metric("out", "step"), (std::vector<double>{1, 2, 3}));
}

}  // namespace
}  // namespace sluice

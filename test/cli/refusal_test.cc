// What is wrong gets exit status 2 and one message, however many ranks there are, and leaves nothing.
#include <algorithm>

#include "absl/strings/str_replace.h"
#include "job/files/safetensors.h"
#include "test/cli/cli_fixture.h"

namespace sluice {
namespace {

using Parts = std::initializer_list<std::string_view>;

class RefusalTest : public CliTest {
 protected:
  testing::AssertionResult RefusesCommand(const Words& words, Parts parts) const {
    const Words before = ListFolder(".");
    const Outcome outcome = Sluice(words);
    if (outcome.status != 2 || std::ranges::count(outcome.output, '\n') != 1) {
      return testing::AssertionFailure() << "status " << outcome.status << ", output:\n" << outcome.output;
    }
    if (ListFolder(".") != before) return testing::AssertionFailure() << "it left files behind";
    return Mentions(outcome.output, parts);
  }

  // The usual job on three ranks, with one piece of its text replaced.
  testing::AssertionResult RefusesEdit(std::string_view from, std::string_view to, Parts parts) const {
    WriteBytes("job.yaml", absl::StrReplaceAll(kJob, {{from, to}}));
    return RefusesCommand({"run", "job.yaml", "--nproc-per-node=3"}, parts);
  }

  testing::AssertionResult RefusesData(const Tensor& input, const Tensor& target, Parts parts) const {
    Save("bad.st", {{"input", input}, {"target", target}});
    return RefusesEdit("train.st", "bad.st", parts);
  }
};

TEST_F(RefusalTest, FaultsInTheJobFile) {
  EXPECT_TRUE(RefusesEdit("optimizer", "optimzer", {"job.yaml:6:1: ", "did you mean \"optimizer\"?"}));
  EXPECT_TRUE(RefusesEdit("steps: 3", "steps: 3\nsteps: 4", {"job.yaml:9:1: ", "repeated key \"steps\""}));
  EXPECT_TRUE(RefusesEdit("batch: 8", "batch: lots", {"job.yaml:5:3: ", "whole number", "lots"}));
  EXPECT_TRUE(RefusesEdit("steps: 3", "", {"job.yaml:1:1: ", "\"steps\" or \"epochs\""}));
  EXPECT_TRUE(RefusesEdit("batch: 8", "batch: 22", {"job.yaml:5:3: ", "only 21 samples", "drop_last"}));
  EXPECT_TRUE(RefusesEdit("momentum: 0.9", "nesterov: true", {"job.yaml:7:18: ", "momentum"}));
  EXPECT_TRUE(RefusesEdit("steps: 3", "steps: 3\neval_every: 1", {"job.yaml:9:1: ", "data.eval"}));
}

TEST_F(RefusalTest, MissingAndShortDataFiles) {
  EXPECT_TRUE(RefusesEdit("train.st", "none.st", {"job.yaml:4:21: ", "none.st", "No such file"}));
  WriteBytes("short.st", ReadBytes("train.st").substr(0, 400));
  EXPECT_TRUE(RefusesEdit("train.st", "short.st", {"job.yaml:4:21: ", "short.st", "cut short"}));

  constexpr std::string_view kTensors = "tensors: {path: train.st}";
  constexpr std::string_view kIdx = "idx: {images: x.idx, labels: y.idx}";
  WriteBytes("x.idx", IdxBytes({8, 2, 2}, std::string(31, 1)));
  WriteBytes("y.idx", IdxBytes({8}, std::string(8, 1)));
  EXPECT_TRUE(RefusesEdit(kTensors, kIdx, {"job.yaml:4:17: ", "x.idx is cut short", "32 bytes", "31"}));
  EXPECT_EQ(Sluice({"plan", "job.yaml"}).status, 0) << "planning needs only the headers";
  WriteBytes("y.idx", IdxBytes({7}, std::string(7, 1)));
  EXPECT_TRUE(RefusesEdit(kTensors, kIdx, {"job.yaml:4:32: ", "7 samples, but \"input\" has 8"}));
}

TEST_F(RefusalTest, DataThatDoesNotSuitTheModel) {
  const Tensor input(DType::kF32, {8, 4});
  const Tensor labels(DType::kI64, {8});
  EXPECT_TRUE(RefusesData(input, Tensor::Of<int64_t>({8}, {0, 1, 2, -100, 0, 3, 0, 0}),
                          {"job.yaml:4:21: ", "bad.st", "sample 5 has the label 3", "3 classes"}));
  EXPECT_TRUE(
      RefusesEdit("batch", "eval: {tensors: {path: bad.st}}\n  batch", {"job.yaml:5:20: ", "label 3"}));
  EXPECT_TRUE(RefusesData(input, Tensor(DType::kF32, {8}), {"job.yaml:4:21: ", "cross_entropy", "f32[8]"}));
  EXPECT_TRUE(RefusesData(Tensor(DType::kF32, {0, 4}), Tensor(DType::kI64, {0}), {"no data"}));
  EXPECT_TRUE(RefusesData(Tensor(DType::kF32, {8, 6}), labels, {"job.yaml:2:3", "6", "4"}));
  EXPECT_TRUE(RefusesEdit("batch", "eval: {tensors: {path: bad.st}}\n  batch", {"job.yaml:5:3: ", "[1,6]"}));
  EXPECT_TRUE(RefusesEdit("steps: 3", "steps: 3\nloss: mse", {"job.yaml:4:21: ", "[21,3]", "[21]"}));
}

TEST_F(RefusalTest, APlanLargerThanMemory) {
  EXPECT_TRUE(RefusesEdit("steps: 3", "steps: 3\nparallel: {memory_limit: 100 B}",
                          {"job.yaml:9:12: parallel.memory_limit: ", "100 B"}));
  EXPECT_TRUE(RefusesCommand({"plan", "job.yaml"}, {"job.yaml:9:12: "}));
  EXPECT_TRUE(RefusesEdit("[4, 5, 3]", "[4, 2000000, 2000000, 3]", {"job.yaml:2:3: model.mlp: ", "TiB"}));
}

TEST_F(RefusalTest, ALastBatchTooSmallForBatchNorm) {
  ASSERT_TRUE(SaveSafetensors("images.st", {{"input", Tensor(DType::kF32, {9, 3, 2, 2})},
                                            {"target", Tensor(DType::kI64, {9})}})
                  .ok());
  EXPECT_TRUE(RefusesCommand({"run", "job.yaml", "--set", "model={resnet: {blocks: [1]}}", "--set",
                              "data={train: {tensors: {path: images.st}}, batch: 8, drop_last: false}"},
                             {"data.drop_last", "last batch has 1 of the 9 samples"}));
}

TEST_F(RefusalTest, WrongWeightsAndPatterns) {
  EXPECT_TRUE(RefusesEdit("data:", "  freeze: ['0.*', 'fc.*']\ndata:", {"job.yaml:3:19: ", "fc.*"}));
  EXPECT_TRUE(RefusesEdit("data:", "  weights: none.st\ndata:", {"job.yaml:3:3: ", "No such file"}));
  EXPECT_TRUE(RefusesEdit("data:", "  weights: train.st\ndata:", {"job.yaml:3:3: ", "0.weight", "input"}));
}

TEST_F(RefusalTest, AnEarlierRunIsKeptUnlessAsked) {
  Train("runs/job", 1);
  const std::string metrics = ReadBytes("runs/job/metrics.jsonl");
  const std::string model = ReadBytes("runs/job/model.safetensors");
  EXPECT_TRUE(RefusesEdit("steps: 3", "steps: 1", {"runs/job", "--overwrite"}));
  EXPECT_TRUE(RefusesCommand({"run", "job.yaml", "--overwrite", "--set", "model.freeze=[x]"}, {"freeze"}));
  EXPECT_TRUE(
      RefusesCommand({"run", "job.yaml", "--overwrite", "--set", "model.weights=runs/job/model.safetensors"},
                     {"own input"}));
  EXPECT_TRUE(RefusesCommand({"run", "job.yaml", "--out", "."}, {"job.yaml exists"}));
  EXPECT_TRUE(RefusesCommand({"run", "job.yaml", "--out", "train.st"}, {"train.st"}));
  EXPECT_EQ(ReadBytes("runs/job/metrics.jsonl"), metrics);
  EXPECT_EQ(ReadBytes("runs/job/model.safetensors"), model);

  WriteBytes("runs/job/notes.txt", "mine");
  EXPECT_EQ(Sluice({"run", "job.yaml", "--overwrite"}).status, 0);
  EXPECT_EQ(Metric("runs/job", "step"), std::vector<double>{1});
  EXPECT_EQ(ReadBytes("runs/job/notes.txt"), "mine");
}

TEST_F(RefusalTest, WrongArguments) {
  const std::pair<Words, std::string_view> cases[] = {
      {{"rnu"}, "did you mean \"run\"?"},
      {{"run"}, "no job file"},
      {{"run", "none.yaml"}, "none.yaml"},
      {{"run", "job.yaml", "steps=1"}, "one job file"},
      {{"run", "job.yaml", "--nproc"}, "did you mean \"--nproc-per-node\"?"},
      {{"run", "job.yaml", "--nproc_per_node=0"}, "--nproc_per_node must be a whole number"},
      {{"run", "job.yaml", "--out", "--trace"}, "--out needs a value"},
      {{"run", "job.yaml", "--trace=no"}, "--trace takes no value"},
      {{"run", "job.yaml", "--json"}, "--json is a flag of plan"},
      {{"run", "job.yaml", "--disable-pass", "nonesuch"}, "nonesuch"},
      {{"plan", "job.yaml", "--dump-passes", "job.yaml/passes"}, "job.yaml/passes"},
      {{"run", "job.yaml", "--resume", "--overwrite"}, "exclude each other"},
      {{"bench", "job.yaml", "--infer", "--data-only"}, "exclude each other"},
      {{"bench", "job.yaml", "--infer", "--nproc-per-node", "2"}, "times one process"},
      {{"bench", "job.yaml", "--set", "steps=0"}, "at least 1"},
      {{"infer", "job.yaml"}, "infer needs --input FILE"},
      {{"run", "net.onnx"}, "is a model, not a job"},
      {{"launch", "--"}, "no program"},
      {{"launch", "--", "./nothing"}, "./nothing"},
  };
  for (const auto& [words, cause] : cases) EXPECT_TRUE(RefusesCommand(words, {cause}));
}

}  // namespace
}  // namespace sluice

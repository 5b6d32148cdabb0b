// `sluice infer` and `sluice bench --infer` with job files. test/job/onnx covers the importer.
#include <sys/stat.h>

#include <algorithm>
#include <filesystem>

#include "job/files/safetensors.h"
#include "test/cli/cli_fixture.h"

namespace sluice {
namespace {

class InferenceTest : public CliTest {
 protected:
  // y = relu(x0 - x1) * 3 + 0.5, as a job with no data and no optimizer.
  void SetUp() override {
    CliTest::SetUp();
    WriteBytes("model.yaml", "model:\n  mlp: {widths: [2, 1, 1]}\n  weights: weights.st\n");
    Save("weights.st", {{"0.weight", Tensor::Of<float>({1, 2}, {1, -1})},
                        {"0.bias", Tensor::Of<float>({1}, {0})},
                        {"2.weight", Tensor::Of<float>({1, 1}, {3})},
                        {"2.bias", Tensor::Of<float>({1}, {0.5})}});
  }

  Outcome Infer(const Tensors& inputs, const std::string& model = "model.yaml") const {
    Save("in.st", inputs);
    return Sluice({"infer", model, "--input", "in.st", "--output", "out.st"});
  }

  static std::vector<float> Output() {
    const Tensor output = LoadSafetensors("out.st").value().at("output");
    return {output.values<float>().begin(), output.values<float>().end()};
  }
};

TEST_F(InferenceTest, WritesTheModelsOutput) {
  const Tensor input = Tensor::Of<double>({3, 2}, {5, 1, 1, 5, 2, 1});
  const Outcome outcome = Infer({{"input", input}, {"target", input}});
  ASSERT_EQ(outcome.status, 0) << outcome.output;
  EXPECT_EQ(Output(), (std::vector<float>{12.5, 0.5, 3.5}));
  EXPECT_TRUE(Mentions(outcome.output, {"output: f32[3,1]", "\"target\" is no input of the model"}));
}

TEST_F(InferenceTest, AgreesWithTheRunsOwnEvaluation) {
  Train("out", 2, {"data.eval={tensors: {path: train.st}}"});
  const Outcome outcome = Sluice({"infer", "job.yaml", "--input", "train.st", "--output", "out.st", "--set",
                                  "model.weights=out/model.safetensors"});
  ASSERT_EQ(outcome.status, 0) << outcome.output;
  const Tensor targets = LoadSafetensors("train.st").value().at("target");
  const std::vector<float> logits = Output();
  double correct = 0;
  for (int64_t row = 0; row < targets.size(); ++row) {
    const auto first = logits.begin() + 3 * row;
    correct += static_cast<double>(std::max_element(first, first + 3) - first) == targets.At(row) ? 1 : 0;
  }
  EXPECT_NEAR(correct / 21, Metric("out", "accuracy").at(0), 1e-9);
}

TEST_F(InferenceTest, RefusesWrongInputsAndWritesNothing) {
  const Tensor wide(DType::kF32, {3, 7});
  const std::pair<Outcome, std::string> cases[] = {
      {Infer({{"x", wide}}), "has no tensor \"input\", which the model needs; it holds [x]"},
      {Infer({{"input", wide}}), "a sample has 7 values"},
      {Infer({{"input", Tensor(DType::kI64, {3, 2})}}), "is i64[3,2], but must be f32[any,2]"},
      {Sluice({"infer", "model.yaml", "--input", "in.st", "--output", "no/out.st"}), "there is no folder no"},
      {Infer({{"input", wide}}, "absent.onnx"), "absent.onnx"}};
  for (const auto& [outcome, message] : cases) {
    EXPECT_EQ(outcome.status, 2);
    EXPECT_TRUE(Mentions(outcome.output, {message}));
  }
  EXPECT_FALSE(LoadSafetensors("out.st").ok());
}

TEST_F(InferenceTest, TheOutputReplacesNoInputPipeOrDevice) {
  Save("in.st", {{"input", Tensor::Of<float>({1, 2}, {5, 1})}});
  std::filesystem::create_symlink("weights.st", "link.st");
  ASSERT_EQ(mkfifo("pipe", 0600), 0);
  const auto infer = [&](const std::string& output) {
    return Sluice({"infer", "model.yaml", "--input=in.st", "--set=data.train.tensors.path=train.st",
                   "--output", output});
  };
  for (const char* path : {"weights.st", "./in.st", "link.st", "model.yaml", "train.st"}) {
    const std::string before = ReadBytes(path);
    EXPECT_TRUE(Mentions(infer(path).output, {"--output would replace "})) << path;
    EXPECT_EQ(ReadBytes(path), before);
  }
  EXPECT_TRUE(Mentions(infer("pipe").output, {"is a pipe or device"}));
  EXPECT_TRUE(Refuses(SaveSafetensors("pipe", {}), {"is a pipe or device"}));
  EXPECT_TRUE(std::filesystem::is_fifo("pipe"));

  std::filesystem::create_symlink(WriteBytes("out.st", "old"), "latest.st");
  ASSERT_EQ(infer("latest.st").status, 0);
  EXPECT_EQ(Output(), std::vector<float>{12.5});
}

TEST_F(InferenceTest, AFileLargerThanTheMemoryLimitIsServedInPieces) {
  constexpr int64_t kRows = 100'003;
  const Tensor input(DType::kF32, {kRows, 2});
  std::vector<float> expected(kRows);
  for (int64_t row = 0; row < kRows; ++row) {
    input.values<float>()[2 * row] = static_cast<float>(row);
    expected[row] = static_cast<float>(row) * 3 + 0.5F;
  }
  WriteBytes("small.yaml", ReadBytes("model.yaml") + "parallel: {memory_limit: 100KiB}\n");
  const Outcome outcome = Infer({{"input", input}}, "small.yaml");
  ASSERT_EQ(outcome.status, 0) << outcome.output;
  EXPECT_TRUE(Output() == expected);
}

TEST_F(InferenceTest, SaysWhenTheModelIsUntrained) {
  EXPECT_TRUE(Mentions(Infer({{"input", Tensor(DType::kF32, {1, 4})}}, "job.yaml").output, {"untrained"}));
}

TEST_F(InferenceTest, BenchTimesPredictions) {
  for (const std::string data : {"{tensors: {path: train.st}}", "{synthetic: {shape: [4]}}"}) {
    const Outcome outcome = Sluice({"bench", "job.yaml", "--infer", "--set", "data.train=" + data});
    ASSERT_EQ(outcome.status, 0) << outcome.output;
    const auto figure = [&](const char* key) { return JsonValues(LastLine(outcome.output), key).at(0); };
    EXPECT_NEAR(figure("samples_per_s") * figure("step_ms"), 8000, 1);
    EXPECT_TRUE(Mentions(outcome.output, {"timing 3 predictions"}));
  }
  EXPECT_TRUE(Mentions(Sluice({"bench", "model.yaml", "--infer"}).output, {"missing key \"data\""}));
}

}  // namespace
}  // namespace sluice

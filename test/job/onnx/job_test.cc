// `model: {onnx: ...}` in job files.
#include <gmock/gmock.h>

#include <cmath>
#include <functional>

#include "test/job/files/scratch.h"
#include "test/job/onnx/model_file.h"
#include "tools/cli/commands/commands.h"

namespace sluice::test {
namespace {

// One step of y = (x + bias) * temperature, at a rate of 1, on one sample.
class OnnxJob : public ScratchTest {
 protected:
  void SetUp() override {
    ScratchTest::SetUp();
    ModelFile file = ModelFile().Input("x", {-1, 2, -1});
    file.Store("bias", Tensor(DType::kF32, {2, 1})).Store("temperature", Tensor::Of<float>({}, {1}));
    Must(file.Node("Add", {"x", "bias"}, {"a"}).Node("Mul", {"a", "temperature"}).Load());
    WriteBytes("job.yaml", R"(
model: {onnx: {path: model/m.onnx, train: [bias]}, freeze: [temperature]}
data: {train: {tensors: {path: data.st}}, batch: 1}
optimizer: {sgd: {lr: 1}}
steps: 1
device: cpu
threads: 1
)");
  }

  // Inputs of 0 with `length` columns, and targets of 0.
  static void WriteData(int64_t length, const Shape& targets, DType type = DType::kI64) {
    Must(SaveSafetensors(
        "data.st", {{"input", Tensor(DType::kF32, {1, 2, length})}, {"target", Tensor(type, targets)}}));
  }

  static absl::StatusOr<Tensors> Train(const std::vector<std::string>& overrides = {}) {
    absl::Status status = RunJob({"job.yaml", overrides}, {.folder = "out", .overwrite = true}, {});
    if (!status.ok()) return status;
    return LoadSafetensors("out/model.safetensors");
  }
};

// Over axis 1, both classes have the probability 0.5. Over the last, the bias shifts all classes alike.
TEST_F(OnnxJob, FindsTheClassesByTheTargetsShape) {
  using testing::DoubleNear;
  const auto moved = testing::ElementsAre(DoubleNear(0.5, 1e-6), DoubleNear(-0.5, 1e-6));
  const auto still = testing::Each(DoubleNear(0, 1e-6));
  WriteData(3, {1, 3});
  EXPECT_THAT(ValuesOf(Must(Train()).at("bias")), moved);
  WriteData(3, {1, 2});
  EXPECT_THAT(ValuesOf(Must(Train()).at("bias")), still);
  EXPECT_TRUE(Refused(Train({"class_axis=1"}).status(), {"[1,3]", "targets are i64[1,2]"}));
  WriteData(2, {1, 2});
  EXPECT_TRUE(Refused(Train().status(), {"set class_axis"}));
  EXPECT_THAT(ValuesOf(Must(Train({"class_axis=1"})).at("bias")), moved);
  EXPECT_THAT(ValuesOf(Must(Train({"class_axis=-1"})).at("bias")), still);
}

// The loss is the mean of y^2, with y = 2 everywhere.
TEST_F(OnnxJob, WeightsLoadOverTheFileAndConstantsTrainWhenNamed) {
  WriteData(1, {1, 2, 1}, DType::kF32);
  const auto train = [](float temperature, const std::string& frozen, const std::string& trained) {
    Must(SaveSafetensors("start.st", {{"bias", Tensor::Of<float>({2, 1}, {2, 2})},
                                      {"temperature", Tensor::Of<float>({}, {temperature})},
                                      {"bn.num_batches_tracked", Tensor(DType::kI64, {})}}));
    return Train(
        {"loss=mse", "model.weights=start.st", "model.freeze=" + frozen, "model.onnx.train=" + trained});
  };
  const Tensors usual = Must(train(1, "[temperature]", "[bias]"));
  EXPECT_EQ(ValuesOf(usual.at("bias")), (std::vector<double>{0, 0}));
  EXPECT_EQ(usual.at("temperature").At(0), 1);
  EXPECT_EQ(Must(train(1, "[]", "[bias, temp*]")).at("temperature").At(0), 1 - 8);
  EXPECT_TRUE(
      Refused(train(3, "[temperature]", "[bias]").status(), {"model.weights", "temperature differs"}));
}

// The step moves the bias to (0.5, -0.5).
TEST_F(OnnxJob, LeavesAModelWithTheTrainedWeightsButNeverOverTheUsersOwn) {
  WriteData(3, {1, 3});
  const Tensors zeros{{"x", Tensor(DType::kF32, {1, 2, 1})}};
  for (const int rate : {1, 2}) {
    Must(Train({"optimizer.sgd.lr=" + std::to_string(rate)}));
    EXPECT_TRUE(Near(Must(Predict(Must(OnnxModel::Load("out/model.onnx")), zeros)),
                     {{"y", Tensor::Of<float>({1, 2, 1}, {0.5F * rate, -0.5F * rate})}}, 1e-6));
  }
  const std::string trained = ReadBytes("out/model.onnx");
  EXPECT_TRUE(Refused(Train({"model.onnx.path=out/model.onnx"}).status(), {"out/model.onnx"}));
  EXPECT_EQ(ReadBytes("out/model.onnx"), trained);

  const std::string own = ReadBytes("model/m.onnx");
  const JobOptions job{"job.yaml", {"model.onnx.path=" + WriteBytes("mine/model.onnx", own)}};
  for (const bool overwrite : {false, true})
    Must(RunJob(job, {.folder = "mine", .overwrite = overwrite}, {}));
  EXPECT_EQ(ReadBytes("mine/model.onnx"), own);
}

TEST_F(OnnxJob, EndsByNamingParametersThatNeverHadAGradient) {
  ModelFile file = ModelFile().Input("x", {-1, 2, -1}).Store("temperature", Tensor::Of<float>({}, {1}));
  file.Store("bias", Tensor(DType::kF32, {2, 1})).Store("encoder", Tensor(DType::kF32, {2, 1}));
  file.Node("Add", {"x", "encoder"}, {"a"}).Node("Round", {"a"}, {"b"}).Node("Add", {"b", "bias"}, {"c"});
  Must(file.Node("Mul", {"c", "temperature"}).Load());
  WriteData(3, {1, 3});
  testing::internal::CaptureStdout();
  testing::internal::CaptureStderr();
  const absl::Status status = Train({"model.onnx.train=[bias, encoder]", "steps=2"}).status();
  const std::string said = testing::internal::GetCapturedStdout() + testing::internal::GetCapturedStderr();
  Must(status);
  EXPECT_TRUE(Mentions(said, {"a gradient of zero in every step: encoder."}));
}

TEST_F(OnnxJob, InfersWithAFileThatHasNoParameters) {
  Must(ModelFile().Input("x", {2}).Node("Neg", {"x"}).Load());
  Must(SaveSafetensors("in.st", {{"x", Tensor::Of<float>({2}, {1, -2})}}));
  Must(InferJob({"model/m.onnx", {}}, "in.st", "out.st"));
  EXPECT_EQ(ValuesOf(Must(LoadSafetensors("out.st")).at("y")), (std::vector<double>{-1, 2}));
}

// The masked class has the probability 0, so nothing moves.
TEST_F(OnnxJob, AWeightThatBeganWithAnInfinityIsSavedWithIt) {
  ModelFile file = ModelFile().Input("x", {-1, 2, -1});
  Must(file.Store("mask", Tensor::Of<float>({2, 1}, {0, -INFINITY})).Node("Add", {"x", "mask"}).Load());
  WriteData(3, {1, 3});
  EXPECT_EQ(ValuesOf(Must(Train({"model.onnx.train=[mask]", "model.freeze=[]"})).at("mask")),
            (std::vector<double>{0, -INFINITY}));
}

TEST_F(OnnxJob, TheLinesThatARefusalGivesCanBePasted) {
  const std::string name = R"(a[0]*"\'é)";
  Must(ModelFile()
           .Input("x", {-1, 2, -1})
           .Store(name, Tensor(DType::kF32, {2, 1}))
           .Node("Add", {"x", name})
           .Load());
  WriteData(3, {1, 3});
  const std::vector<std::string> undeclared{"model={onnx: {path: model/m.onnx}}"};
  const std::string refusal(Train(undeclared).status().message());
  const std::string patterns = refusal.substr(refusal.rfind("train: ") + 7);
  EXPECT_NEAR(Must(Train({undeclared[0], "model.onnx.train=" + patterns})).at(name).At(0), 0.5, 1e-6);
  // To evaluate, it need not be known.
  EXPECT_EQ(Must(Train({undeclared[0], "steps=0"})).at(name).At(0), 0);
}

// The gradient of -log p by the logits is p less 1 at the target, which is class 0.
TEST_F(OnnxJob, CrossEntropyOfProbabilitiesIsTheirNegativeLogarithm) {
  WriteData(3, {1, 3});
  const auto step = [](float odds, const std::function<void(ModelFile&)>& end) {
    ModelFile file = ModelFile().Input("x", {-1, 2, -1}).Store("temperature", Tensor::Of<float>({}, {2}));
    file.Store("bias", Tensor::Of<float>({2, 1}, {0, odds})).Node("Add", {"x", "bias"}, {"a"});
    end(file.Node("Softmax", {"a"}, {"p"}, {{"axis", 1}}));
    Must(file.Load());
    return Must(Train()).at("bias").At(0);
  };
  const auto softmax = [](ModelFile& file) { file.Node("Identity", {"p"}); };
  const auto log_softmax = [](ModelFile& file) { file.Node("LogSoftmax", {"a"}, {"y"}, {{"axis", 1}}); };
  const auto ensemble = [](ModelFile& file) {
    file.Node("Add", {"p", "p"}, {"q"}).Node("Div", {"q", "temperature"});
  };
  EXPECT_NEAR(step(std::log(3.0F), softmax), 0.75, 1e-6);
  EXPECT_NEAR(step(std::log(3.0F), log_softmax), 0.75, 1e-6);
  EXPECT_NEAR(step(std::log(3.0F), ensemble), 0.75, 1e-6);
  const auto picked = [](ModelFile& file) {
    file.Store("all", Shape{0, 1, 2}).Node("Gather", {"p", "all"}, {"y"}, {{"axis", 2}});
  };
  EXPECT_NEAR(step(std::log(3.0F), picked), 0.75, 1e-6);
  EXPECT_NEAR(step(500, softmax), 1, 1e-6) << "though p rounds to 0";
  EXPECT_TRUE(Mentions(ReadBytes("out/metrics.jsonl"), {"\"loss\": 500,"}));
}

// The logits of any image are log(1) and log(3).
TEST_F(OnnxJob, InferPrintsProbabilitiesAndOnlyThoseOfAClassifier) {
  using namespace std::string_literals;
  WriteBytes("a.bmp",
             "BM:\0\0\0\0\0\0\0"
             "6\0\0\0(\0\0\0\1\0\0\0\1\0\0\0\1\0\x18\0"s +
                 std::string(28, '\0'));
  const auto infer = [](const std::string& last, const std::vector<std::string>& keys = {},
                        const std::string& output = "") {
    ModelFile file = ModelFile().Input("x", {-1, 3, 1, 1}).Store("w", Tensor(DType::kF32, {3, 2}));
    file.Store("b", Tensor::Of<float>({2}, {0, std::log(3.0F)})).Node("Flatten", {"x"}, {"a"});
    Must(file.Node("Gemm", {"a", "w", "b"}, {"logits"}).Node(last, {"logits"}).Load());
    testing::internal::CaptureStdout();
    const absl::Status status = InferJob({"model/m.onnx", keys}, "a.bmp", output);
    return testing::internal::GetCapturedStdout() + std::string(status.message());
  };
  for (const std::string last : {"Identity", "Softmax", "LogSoftmax"})
    EXPECT_EQ(infer(last), "a.bmp\n  0.7500  1\n  0.2500  0\n") << last;
  EXPECT_EQ(infer("Sigmoid", {"model.class_names=" + WriteBytes("names.txt", "cat\ndog")}),
            "a.bmp\n  0.7500  dog\n  0.5000  cat\n");
  for (const std::string& printed : {infer("Sigmoid"), infer("Tanh"), infer("Identity", {"loss=mse"})})
    EXPECT_TRUE(printed.starts_with("the model gives f32[2]") && Mentions(printed, {"--output"})) << printed;
  EXPECT_EQ(infer("Tanh", {}, "out.st"), "a.bmp\n");
  EXPECT_TRUE(Near(Must(LoadSafetensors("out.st")), {{"y", Tensor::Of<float>({1, 2}, {0, 0.8F})}}, 1e-6));
}

}  // namespace
}  // namespace sluice::test

// `model: {onnx: ...}` in job files.
#include <gmock/gmock.h>

#include <cmath>

#include "job/train/commands.h"
#include "test/job/files/scratch.h"
#include "test/job/onnx/model_file.h"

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
model: {onnx: {path: model/m.onnx}}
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
  const auto train = [](float temperature, const std::string& change) {
    Must(SaveSafetensors("start.st", {{"bias", Tensor::Of<float>({2, 1}, {2, 2})},
                                      {"temperature", Tensor::Of<float>({}, {temperature})},
                                      {"bn.num_batches_tracked", Tensor(DType::kI64, {})}}));
    return Train({"loss=mse", "model.weights=start.st", change});
  };
  const Tensors usual = Must(train(1, "model.freeze=[temperature]"));
  EXPECT_EQ(ValuesOf(usual.at("bias")), (std::vector<double>{0, 0}));
  EXPECT_EQ(usual.at("temperature").At(0), 1);
  EXPECT_EQ(Must(train(1, "model.onnx.train=[temp*]")).at("temperature").At(0), 1 - 8);
  EXPECT_TRUE(Refused(train(3, "seed=0").status(), {"model.weights", "temperature differs"}));
}

// The masked class has the probability 0, so nothing moves.
TEST_F(OnnxJob, AWeightThatBeganWithAnInfinityIsSavedWithIt) {
  ModelFile file = ModelFile().Input("x", {-1, 2, -1});
  Must(file.Store("mask", Tensor::Of<float>({2, 1}, {0, -INFINITY})).Node("Add", {"x", "mask"}).Load());
  WriteData(3, {1, 3});
  EXPECT_EQ(ValuesOf(Must(Train({"model.onnx.train=[mask]"})).at("mask")),
            (std::vector<double>{0, -INFINITY}));
}

}  // namespace
}  // namespace sluice::test

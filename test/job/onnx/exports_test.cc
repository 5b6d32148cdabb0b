// The models that make_expected.py wrote, against what PyTorch and ONNX Runtime gave for them.
#include <gmock/gmock.h>

#include <cmath>

#include "absl/strings/str_cat.h"
#include "job/cuda/loader.h"
#include "test/job/onnx/model_file.h"

namespace sluice::test {
namespace {

using testing::Contains;
using testing::HasSubstr;

std::string PathOf(std::string_view name) { return absl::StrCat("test/job/onnx/exports/", name); }
OnnxModel Export(const std::string& name) { return Must(OnnxModel::Load(PathOf(name + ".onnx"))); }
Tensors FromPyTorch() { return Must(LoadSafetensors(PathOf("pytorch.safetensors"))); }

class OnnxExports : public testing::TestWithParam<DeviceKind> {
 protected:
  void SetUp() override {
    if (GetParam() == DeviceKind::kCuda && VisibleGpus() == 0) GTEST_SKIP() << "no GPU";
  }
};

TEST_P(OnnxExports, EachOperatorMatchesOnnxRuntime) {
  const OnnxModel model = Export("operators");
  Tensors expected = Must(LoadSafetensors(PathOf("operators.safetensors")));
  Tensors inputs;
  for (const OnnxModel::Port& port : model.inputs()) inputs.insert(expected.extract(port.name));
  const Tensors outputs = Must(Predict(model, inputs, GetParam()));
  ASSERT_EQ(outputs.size(), expected.size());
  for (const auto& [name, tensor] : expected) {
    EXPECT_EQ(outputs.at(name).dtype(), tensor.dtype()) << name;
    EXPECT_TRUE(Near({{name, outputs.at(name)}}, {{name, tensor}}, 1e-5));
  }
}

TEST_P(OnnxExports, EachServesAnotherBatchSizeLikePyTorch) {
  const Tensors expected = FromPyTorch();
  for (const std::string name : {"recipe", "folded", "dynamo", "fixed"}) {
    const Tensors outputs = Must(Predict(Export(name), {{"x", expected.at("x0")}}, GetParam()));
    EXPECT_TRUE(Near(outputs, {{"y", expected.at("served")}}, 1e-4)) << name;
  }
}

void Train(DeviceKind device, const Cluster& cluster) {
  const Tensors expected = FromPyTorch();
  const OnnxModel model = Export("recipe");
  JobBuilder job = CpuJob([&](const Scope& scope, const Inputs& in) -> Outputs {
    return {{"loss", CrossEntropy(model(scope, {{"x", in["x"]}}).at("y"), in["y"])}};
  });
  job.Device(device).Input("x", {7, 3, 8, 8}).Input("y", {7}, DType::kI64).SyncBatchNorm();
  Program program = Must(job.Minimize("loss", Sgd{.lr = 0.05, .momentum = 0.5}).Compile(cluster));
  const Tensors start = Must(program.Weights());
  for (const std::string step : {"0", "1", "2"}) {
    const Results results =
        Must(program.Step({{"x", expected.at("x" + step)}, {"y", expected.at("y" + step)}}));
    EXPECT_NEAR(Must(results.Number("loss")), expected.at("loss" + step).At(0), 1e-3);
  }
  const Tensors end = Must(program.Weights());
  EXPECT_EQ(std::ssize(end), std::ranges::count_if(expected, [](const auto& entry) {
              return entry.first.starts_with("update/");
            }));
  for (const auto& [name, tensor] : end) {
    const Tensor update = expected.at("update/" + name);
    double error = 0;
    double norm = 0;
    for (int64_t i = 0; i < tensor.size(); ++i) {
      error = std::hypot(error, tensor.At(i) - start.at(name).At(i) - update.At(i));
      norm = std::hypot(norm, update.At(i));
    }
    EXPECT_LT(error, 0.02 * norm) << name;
  }
}

TEST_P(OnnxExports, TheRecipeTrainsLikePyTorch) { Train(GetParam(), Cluster()); }

INSTANTIATE_TEST_SUITE_P(, OnnxExports, testing::Values(DeviceKind::kCpu, DeviceKind::kCuda),
                         [](const testing::TestParamInfo<DeviceKind>& device) {
                           return device.param == DeviceKind::kCpu ? "Cpu" : "Cuda";
                         });

TEST(OnnxRecipe, TrainsLikePyTorchOnThreeRanks) {
  OnRanks(3, [](const Cluster& cluster) { Train(DeviceKind::kCpu, cluster); });
}

TEST(OnnxRecipe, KeepsTheMaskAsABuffer) {
  const OnnxModel model = Export("recipe");
  EXPECT_THAT(model.buffers(), testing::ElementsAre(testing::Key("mask")));
}

TEST(OnnxRecipe, IsAdvisedForTheOtherExports) {
  EXPECT_THAT(Export("recipe").training_warnings(), testing::IsEmpty());
  for (const std::string name : {"folded", "dynamo"}) {
    const OnnxModel model = Export(name);
    EXPECT_THAT(model.training_warnings(), Contains(HasSubstr("folded away"))) << name;
    EXPECT_THAT(model.training_warnings(), Contains(HasSubstr("lost PyTorch's name"))) << name;
    EXPECT_THAT(model.training_warnings(), Contains(HasSubstr("do_constant_folding=False"))) << name;
  }
}

TEST(OnnxRecipe, IsNotNeededToKeepEqualParametersApartInTheOlderExporter) {
  EXPECT_THAT(Export("folded").parameters(), testing::IsSupersetOf({"layer.weight", "twin.weight"}));
  EXPECT_THAT(Export("dynamo").training_warnings(), Contains(HasSubstr("train as one")));
}

}  // namespace
}  // namespace sluice::test

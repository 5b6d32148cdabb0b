// The models that make_expected.py wrote, against what PyTorch and ONNX Runtime gave for them.
#include <gmock/gmock.h>

#include <cmath>

#include "absl/strings/str_cat.h"
#include "core/base/status.h"
#include "job/cuda/loader.h"
#include "test/job/files/scratch.h"
#include "test/job/onnx/model_file.h"

namespace sluice::test {
namespace {

std::string PathOf(std::string_view name) { return absl::StrCat("test/job/onnx/exports/", name); }
OnnxModel Export(const std::string& name) { return Must(OnnxModel::Load(PathOf(name + ".onnx"))); }
Tensors FromPyTorch() { return Must(LoadSafetensors(PathOf("pytorch.safetensors"))); }

class OnnxExports : public testing::TestWithParam<DeviceKind> {
 protected:
  void SetUp() override {
    if (GetParam() == DeviceKind::kCuda && VisibleGpus() == 0) GTEST_SKIP() << "no GPU";
  }
};

TEST_P(OnnxExports, EachOperatorMatchesOnnxRuntime) { ExpectOnnxRuntimesResults(PathOf(""), GetParam()); }

TEST_P(OnnxExports, EachServesAnotherBatchSizeLikePyTorch) {
  const Tensors expected = FromPyTorch();
  for (const std::string name : {"recipe", "folded", "dynamo", "fixed"}) {
    const Tensors outputs = Must(Predict(Export(name), {{"x", expected.at("x0")}}, GetParam()));
    EXPECT_TRUE(Near(outputs, {{"y", expected.at("served")}}, 1e-4)) << name;
  }
}

using OnnxPlans = ScratchTest;

// Their matrices are made large enough to be left unread, among them tied and transposed ones.
TEST_F(OnnxPlans, HaveTheSameParametersWithoutTheirValues) {
  for (const std::string name : {"recipe", "folded", "fixed", "newer_tied", "older_tied", "recipe_words"}) {
    onnx::file::Model model;
    ASSERT_TRUE(model.ParseFromString(ReadBytes(start() + "/" + PathOf(name + ".onnx"))));
    for (onnx::file::Tensor& stored : *model.mutable_graph()->mutable_initializer()) {
      if (stored.dims_size() != 2 || stored.data_type() != 1) continue;
      for (int64_t& size : *stored.mutable_dims()) size *= 64;
      stored.set_raw_data(std::string(stored.dims(0) * stored.dims(1) * sizeof(float), '='));
    }
    WriteBytes("large.onnx", model.SerializeAsString());
    const OnnxModel whole = Must(OnnxModel::Load("large.onnx"));
    EXPECT_FALSE(whole.parameters().empty());
    EXPECT_EQ(Must(OnnxModel::LoadForPlanning("large.onnx")).parameters(), whole.parameters()) << name;
  }
}

void Train(DeviceKind device, const Cluster& cluster) {
  const Tensors expected = FromPyTorch();
  const OnnxModel model = Must(OnnxModel::Load(PathOf("recipe.onnx"), {"token"}));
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

TEST(OnnxRecipe, IsNotNeededToKeepEqualParametersApartInTheOlderExporter) {
  EXPECT_THAT(Export("folded").parameters(), testing::IsSupersetOf({"layer.weight", "twin.weight"}));
}

using Patterns = std::vector<std::string>;

// What PyTorch had after one step, and that step's x and y.
Tensors AfterOneStep(const std::string& name) {
  Tensors state;
  for (const auto& [key, tensor] : Must(LoadSafetensors(PathOf("trained.safetensors")))) {
    if (key.starts_with(name + "/")) state[key.substr(name.size() + 1)] = tensor;
  }
  return state;
}

// The model's whole state after one step at a rate of 1.
absl::StatusOr<Tensors> TrainOnce(const std::string& name, const Tensors& data, const Patterns& trained = {},
                                  const Patterns& frozen = {}) {
  const OnnxModel model = Must(OnnxModel::Load(PathOf(name + ".onnx"), trained));
  JobBuilder job = CpuJob([&](const Scope& scope, const Inputs& in) -> Outputs {
    return {{"loss", CrossEntropy(model(scope, {{"x", in["x"]}}).at("y"), in["y"])}};
  });
  const Tensors batch{{"x", data.at("x")}, {"y", data.at("y")}};
  for (const auto& [input, tensor] : batch) job.Input(input, tensor.shape(), tensor.dtype());
  for (const std::string& pattern : frozen) job.Freeze(pattern);
  ASSIGN_OR_RETURN(Program program, job.Minimize("loss", Sgd{.lr = 1}).Compile());
  Must(program.Step(batch));
  Tensors state = Must(program.Weights());
  state.insert(model.buffers().begin(), model.buffers().end());
  return state;
}

// A file has one name for a tied weight, and no count of batches.
testing::AssertionResult TrainsLikePyTorch(const std::string& name, const std::string& absent,
                                           const Patterns& trained = {}, const Patterns& frozen = {}) {
  Tensors expected = AfterOneStep(name);
  const Tensors state = Must(TrainOnce(name, expected, trained, frozen));
  for (const std::string& key : Patterns{"x", "y", absent}) expected.erase(key);
  return Near(state, expected, 1e-4);
}

TEST(OnnxWeights, FollowTheNewerExportersRecord) {
  EXPECT_TRUE(TrainsLikePyTorch("newer_tied", "embed.weight"));
  EXPECT_TRUE(TrainsLikePyTorch("unoptimised", "embed.weight"));
}

TEST(OnnxWeights, ThatAnOlderExportLeavesOpenMustBeDeclared) {
  const Tensors words = AfterOneStep("recipe_words");
  EXPECT_TRUE(Refused(TrainOnce("recipe_words", words).status(),
                      {R"(freeze: ["scale", "shift"])", R"(train: ["scale", "shift"])"}));
  EXPECT_TRUE(Refused(TrainOnce("recipe_words", words, {"scale"}).status(), {R"(freeze: ["shift"])"}));
  EXPECT_TRUE(Refused(TrainOnce("recipe_words", words, {}, {"shift"}).status(), {R"(train: ["scale"])"}));
  EXPECT_TRUE(TrainsLikePyTorch("recipe_words", "", {"scale"}, {"shift"}));
}

TEST(OnnxWeights, OfNormsTrainButThoseOfAFrozenBatchNormDoNot) {
  EXPECT_TRUE(Refused(TrainOnce("recipe_norms", AfterOneStep("recipe_norms")).status(),
                      {R"(freeze: ["1.bias", "1.running_mean", "1.running_var", "1.weight"])"}));
  EXPECT_TRUE(TrainsLikePyTorch("recipe_norms", "4.num_batches_tracked", {}, {"1.*"}));
}

TEST(OnnxWeights, ThatAnExporterChangedAreRefusedWithTheRemedy) {
  const Tensors words = AfterOneStep("recipe_words");
  const Tensors images = AfterOneStep("recipe_norms");
  const Tensors mixed{{"x", FromPyTorch().at("x0")}, {"y", FromPyTorch().at("y0")}};
  for (const auto& [name, data, culprit] : {std::tuple("older_tied", &words, "onnx::MatMul_"),
                                            {"older", &words, "onnx::MatMul_"},
                                            {"older_norms", &images, "onnx::"},
                                            {"newer_equal", &words, "norms.0.bias"},
                                            {"newer_scale_1", &words, "\"scale\""},
                                            {"newer_norms", &images, "3.bias"},
                                            {"folded", &mixed, "onnx::"},
                                            {"dynamo", &mixed, "layer.bias"}}) {
    for (const Patterns& trained : {Patterns(), Patterns{"*"}}) {
      EXPECT_TRUE(Refused(TrainOnce(name, *data, trained).status(), {culprit, "sluice.export"})) << name;
    }
  }
}

TEST(OnnxWeights, ThatAnExporterChangedTrainAsTheyAreWhenNamed) {
  const Tensors state =
      Must(TrainOnce("older_tied", AfterOneStep("recipe_words"), {"onnx::*", "scale"}, {"shift"}));
  EXPECT_EQ(std::ranges::count_if(state, [](const auto& entry) { return entry.first.starts_with("onnx::"); }),
            3);
}

TEST(OnnxWeights, ThatARunSavedStayAsTheyWereStored) {
  // Every matrix of the file, under the exporter's own names.
  onnx::file::Model file;
  ASSERT_TRUE(file.ParseFromString(ReadBytes(PathOf("newer_tied.onnx"))));
  std::set<std::string> saved;
  for (const auto& tensor : file.graph().initializer()) {
    if (tensor.dims_size() == 2) saved.insert(tensor.name());
  }
  EXPECT_THAT(Export("newer_tied").parameters(), testing::Not(testing::IsSupersetOf(saved)));
  EXPECT_THAT(Must(OnnxModel::Load(PathOf("newer_tied.onnx"), {}, saved)).parameters(),
              testing::IsSupersetOf(saved));
}

TEST(OnnxRecipe, DrawsNoWarning) {
  EXPECT_THAT(Export("recipe").training_warnings(), testing::IsEmpty());
  EXPECT_THAT(Export("recipe_norms").training_warnings(), testing::IsEmpty());
  EXPECT_EQ(Export("recipe_norms").fixed_batch_norms(), 1);
  EXPECT_THAT(Export("older").training_warnings(), testing::ElementsAre(testing::HasSubstr("dropout")));
}

}  // namespace
}  // namespace sluice::test

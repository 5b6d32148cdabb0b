// Operators whose results have no fixed size or no fixed value.
#include <gmock/gmock.h>

#include <cmath>

#include "test/job/files/scratch.h"
#include "test/job/onnx/model_file.h"

namespace sluice::test {
namespace {

using OnnxSelection = ScratchTest;
using OnnxRandom = ScratchTest;
using Values = std::vector<double>;

// Twice those of x + w that are positive.
ModelFile Positives() {
  ModelFile file = ModelFile().Input("x", {4}).Store("w", Tensor::Of<float>({4}, {1, 1, 1, 1}));
  file.Store("zero", Tensor(DType::kF32, {}))
      .Node("Add", {"x", "w"}, {"a"})
      .Node("Greater", {"a", "zero"}, {"b"});
  return file.Node("Compress", {"a", "b"}, {"c"}).Node("Add", {"c", "c"});
}

TEST_F(OnnxSelection, GivesEachCallItsOwnSize) {
  const Predictor predictor =
      Must(Must(Positives().Load()).Job().Device(DeviceKind::kCpu).Threads(1).CompilePredictor());
  const auto run = [&](const std::vector<float>& x) {
    return ValuesOf(Must(predictor.Run({{"x", Tensor::Of({4}, x)}})).at("y"));
  };
  EXPECT_EQ(run({1, -5, 2, -1}), (Values{4, 6}));
  EXPECT_EQ(run({-1, -5, -2, -1}), Values{});
  EXPECT_EQ(run({0, 1, 2, 3}), (Values{2, 4, 6, 8}));
}

TEST_F(OnnxSelection, IsRefusedInTraining) {
  const OnnxModel model = Must(Positives().Load({"w"}));
  JobBuilder job = CpuJob([&](const Scope& scope, const Inputs& in) -> Outputs {
    return {{"loss", Sum(model(scope, {{"x", in["x"]}}).at("y"))}};
  });
  EXPECT_TRUE(
      Refused(job.Input("x", {4}).Minimize("loss", Sgd{.lr = 1}).Compile().status(), {"to_c", "Compress"}));
}

TEST_F(OnnxRandom, HasItsMeanAndDeviationAndDiffersFromCallToCall) {
  constexpr int64_t kCount = 20000;
  const Tensor x = Tensor::Of({kCount}, std::vector(kCount, 0.25F));
  const std::tuple<std::string, ModelFile::Attributes, double, double> cases[] = {
      {"RandomNormalLike", {{"mean", 3.0F}, {"scale", 2.0F}}, 3, 2},
      {"RandomUniformLike", {{"low", -1.0F}, {"high", 5.0F}}, 2, std::sqrt(3)},
      {"Bernoulli", {}, 0.25, std::sqrt(3) / 4}};
  for (const auto& [type, attributes, mean, deviation] : cases) {
    const OnnxModel model =
        Must(ModelFile().Input("x", {kCount}).Node(type, {"x"}, {"y"}, attributes).Load());
    const Predictor predictor = Must(model.Job().Device(DeviceKind::kCpu).Threads(1).CompilePredictor());
    const Values drawn = ValuesOf(Must(predictor.Run({{"x", x}})).at("y"));
    double sum = 0;
    double squares = 0;
    for (const double value : drawn) sum += value, squares += (value - mean) * (value - mean);
    EXPECT_NEAR(sum / kCount, mean, 0.03 * deviation) << type;
    EXPECT_NEAR(std::sqrt(squares / kCount), deviation, 0.03 * deviation) << type;
    EXPECT_NE(ValuesOf(Must(predictor.Run({{"x", x}})).at("y")), drawn) << type;
  }
}

}  // namespace
}  // namespace sluice::test

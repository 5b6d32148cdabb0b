// The recipes on simulated GPUs, beside PyTorch's results.
#include "absl/strings/str_cat.h"
#include "test/gpu_sim/tests/expectations.h"
#include "test/job/recipes/convnext.h"

namespace sluice::gpu_sim {
namespace {

using test::Must;
using SimulatedRecipe = test::Recipe;

TEST_F(SimulatedRecipe, JobFilesFollowPyTorch) {
  for (const auto& [name, layout] : {std::pair("unet", "parallel.shard=parameters"),
                                     {"flow", "parallel.pipeline=2"},
                                     {"gpt2", "parallel.tensor=2"}}) {
    SCOPED_TRACE(name);
    const Simulation simulation({.gpus = 2, .seed = 1});
    Must(Run(name, {"device=cuda", layout}, 2));
    ExpectPyTorchsResults(name);
    ExpectNoFaults(simulation);
  }
}

TEST_F(SimulatedRecipe, ConvNextFollowsTimm) {
  const Simulation simulation({.gpus = 2, .seed = 2});
  test::TrainConvNext(2, {.shard = Shard::kOptimizer}, test::kConvNextSteps, /*resume=*/false,
                      DeviceKind::kCuda);
  ExpectPyTorchsResults("convnext");
  ExpectNoFaults(simulation);
}

// Masks go with pixels that stay bytes until they are on the GPU; mixed ones cannot.
TEST_F(SimulatedRecipe, MasksAndMixedPhotosTrainAsOnTheCpu) {
  for (int i = 0; i < 4; ++i) {
    const std::string name = absl::StrCat("/", i % 2, "/", i, ".png");
    for (const std::string folder : {"images", "masks"}) WriteBytes(folder + name, "");
    Must(SaveImageSheet("images" + name, test::Noise(name, {1, 3, 1, 10})));
    Must(SaveImageSheet("masks" + name, test::Noise(name, {1, 1, 1, 10}), -1, 300));
  }
  const test::Keys masks{
      "data={train: {image_folder: {path: images, masks: masks}}, batch: 4, augment: crop_flip}", "loss=dice",
      "optimizer={sgd: {lr: 0.1}}"};
  const test::Keys mixed{
      "data={train: {image_folder: {path: images}}, batch: 4, mixup: 1, cutmix: 1, image: {size: 4}}",
      "model={mlp: {widths: [48, 2]}}", "loss=cross_entropy", "optimizer={sgd: {lr: 0.1}}"};
  for (test::Keys keys : {masks, mixed}) {
    Must(Run("unet", keys));
    const Tensors expected = Must(LoadSafetensors("out/model.safetensors"));
    const Simulation simulation;
    keys.emplace_back("device=cuda");
    Must(Run("unet", keys));
    EXPECT_TRUE(test::Near(Must(LoadSafetensors("out/model.safetensors")), expected, 1e-5));
    ExpectNoFaults(simulation);
  }
}

TEST_F(SimulatedRecipe, BinaryTargetsGiveTheCpusFigures) {
  std::vector<double> masks = test::ValuesOf(test::Labels("masks", int64_t{4} * 3 * 6 * 8));
  for (double& label : masks) label = static_cast<int>(label) % 3;
  Must(SaveSafetensors("binary.st", {{"image", test::Noise("images", {4, 3, 6, 8})},
                                     {"label", Tensor::Of({4, 3, 6, 8}, masks).Cast(DType::kU8)}}));
  const auto figures = [&](const std::string& device) {
    Must(Run("unet",
             {"data={train: {tensors: {path: binary.st}}, eval: {tensors: {path: binary.st}}, batch: 4}",
              "loss=[{kind: dice, ignore: 2}, {kind: bce, ignore: 2}]", "class_axis=1", "steps=1",
              "device=" + device}));
    return test::RowsWith("out", "miou").at(0);
  };
  const nlohmann::json expected = figures("cpu");
  const Simulation simulation;
  const nlohmann::json actual = figures("cuda");
  for (const auto& [name, value] : expected.items()) EXPECT_NEAR(actual.at(name), value, 1e-5) << name;
  ExpectNoFaults(simulation);
}

TEST(SimulatedLayers, GivePyTorchsValuesAndGradients) {
  const Simulation simulation;
  test::ExpectPyTorchsLayers(DeviceKind::kCuda);
  ExpectNoFaults(simulation);
}

TEST(SimulatedLayers, UpdateOnlyTheNamedRowsOfATable) {
  const auto model = [](const Scope& scope, const Inputs& in) {
    const Value rows = Gather(scope.Parameter("table", {200, 2}, Initializer::Constant(1)), in["ids"], 0);
    return Outputs{{"loss", Sum(rows * rows)}};
  };
  const Simulation simulation;
  Program program = Must(test::CpuJob(model)
                             .Device(DeviceKind::kCuda)
                             .Input("ids", {3}, DType::kI64)
                             .Minimize("loss", Sgd{.lr = 0.125})
                             .Compile());
  Must(program.Step({{"ids", Tensor::Of<int64_t>({3}, {199, 0, -1})}}));
  std::vector<double> expected(400, 1);
  expected[0] = expected[1] = 0.75;
  expected[398] = expected[399] = 0.5;
  EXPECT_EQ(test::ValuesOf(Must(program.Weights()).at("table")), expected);
  ExpectNoFaults(simulation);
}

TEST(SimulatedLayers, DrawTheCpusRandomNumbers) {
  const auto model = [](const Scope& scope, const Inputs& /*in*/) {
    return Outputs{{"uniform", RandomUniform(scope, {99})},
                   {"normal", RandomNormal(scope, {99})},
                   {"dice", RandomIntegers(scope, {99}, 6)}};
  };
  const auto draw = [&](DeviceKind device) {
    Program program = Must(test::CpuJob(model).Device(device).Compile());
    const Results results = Must(program.Evaluate({}));
    Tensors drawn;
    for (const char* name : {"uniform", "normal", "dice"}) drawn[name] = Must(results.Get(name));
    return drawn;
  };
  const Simulation simulation;
  EXPECT_TRUE(test::Near(draw(DeviceKind::kCuda), draw(DeviceKind::kCpu), 1e-5));
  ExpectNoFaults(simulation);
}

}  // namespace
}  // namespace sluice::gpu_sim

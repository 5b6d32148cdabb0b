// What the C++ API offers a loop of one's own.
#include <cmath>

#include "test/job/recipes/recipe.h"

namespace sluice::test {
namespace {

TEST(LayersTest, GivePyTorchsValuesAndGradients) { ExpectPyTorchsLayers(DeviceKind::kCpu); }

Outputs WeightTimesThree(const Scope& scope, const Inputs& /*in*/) {
  const Value other = scope.Parameter("other", {1}, Initializer::Constant(5));
  return {{"loss", Sum(3 * scope.Parameter("w", {1}, Initializer::Constant(1)) + Detach(other))}};
}

TEST(OwnLoopTest, TakesTheRateFromTheCaller) {
  Program program = Must(CpuJob(WeightTimesThree)
                             .Minimize("loss", Sgd{.lr = 1, .weight_decay = 1}, GivenSchedule{"rate"})
                             .Compile());
  EXPECT_EQ(Must(Must(program.Step({{"rate", Tensor::Of<float>({}, {0.5})}})).Number("lr")), 0.5);
  const Tensors weights = Must(program.Weights());
  EXPECT_EQ(weights.at("w").At(0), 1 - 0.5 * (3 + 1));
  EXPECT_EQ(weights.at("other").At(0), 5) << "no gradient reaches it, so it does not even decay";
  EXPECT_TRUE(Refused(program.Step({}).status(), {"\"rate\" is missing"}));
  EXPECT_EQ(Must(Must(program.Evaluate({})).Number("loss")), -3 + 5);
}

TEST(OwnLoopTest, ReportsGradientsWithoutTheLossScaleOrClipping) {
  Program program = Must(CpuJob(WeightTimesThree)
                             .Minimize("loss", Sgd())
                             .MixedPrecision(Precision::kF16)
                             .ClipGradients(1)
                             .ReportGradients("w")
                             .ReportGradientNorm()
                             .Compile());
  const Results results = Must(program.Step({}));
  EXPECT_EQ(Must(results.Number("gradient/w")), 3);
  EXPECT_EQ(Must(results.Number("grad_norm")), 3);
}

using OwnLoop = ScratchTest;

TEST_F(OwnLoop, LoadsPartOfAModelAndStartsItsAverageThere) {
  Program program = Must(CpuJob(WeightTimesThree).Minimize("loss", Sgd{.lr = 1}).Average(0.75).Compile());
  Must(SaveSafetensors("part.safetensors", {{"w", Tensor::Of<float>({1}, {8})}}));
  EXPECT_TRUE(Refused(program.LoadWeights("part.safetensors"), {"part.safetensors", "1 missing: other"}));
  EXPECT_TRUE(Refused(program.SetWeights({{"v", Tensor::Of<float>({1}, {8})}}, Coverage::kSome),
                      {"not in the model: v"}));
  Must(program.LoadWeights("part.safetensors", Coverage::kSome));
  Must(program.Step({}));
  EXPECT_TRUE(Near(
      Must(program.Weights(std::nullopt, WeightSet::kAverage)),
      {{"w", Tensor::Of<float>({1}, {0.75 * 8 + 0.25 * 5})}, {"other", Tensor::Of<float>({1}, {5})}}, 0));
}

TEST(OwnLoopTest, KeepsAScopeInEvaluationAndAveragesStatistics) {
  const auto model = [](const Scope& scope, const Inputs& in) {
    Outputs outputs;
    for (const auto& [name, own] : {std::pair("student", scope / "student"),
                                    {"marked", (scope / "marked").Evaluating()},
                                    {"teacher", scope / "teacher"}})
      outputs[name] =
          nn::Dropout(own, nn::BatchNorm(own / "norm", in["x"], {.eps = 1e-12, .momentum = 1}), 0.5);
    outputs["loss"] = Sum(outputs["student"] + outputs["marked"] + outputs["teacher"]);
    return outputs;
  };
  Program program = Must(CpuJob(model)
                             .Input("x", {4, 1})
                             .Minimize("loss", Sgd{.lr = 1})
                             .Evaluating("teacher.*")
                             .Average(0.5)
                             .Compile());
  const Tensor x = Tensor::Of<float>({4, 1}, {1, 2, 3, 6});
  const Results results = Must(program.Step({{"x", x}}));
  const Tensors weights = Must(program.Weights());
  for (const std::string name : {"marked", "teacher"}) {
    EXPECT_EQ(ValuesOf(Must(results.Get(name))), ValuesOf(x));
    EXPECT_EQ(weights.at(name + ".norm.running_mean").At(0), 0);
    EXPECT_EQ(weights.at(name + ".norm.bias").At(0), -4) << "it trains all the same";
  }
  EXPECT_EQ(weights.at("student.norm.running_mean").At(0), 3);
  EXPECT_EQ(Must(program.Weights(0, WeightSet::kAverage)).at("student.norm.running_mean").At(0), 1.5);
}

TEST(OwnLoopTest, DrawsAlikeOnAnyRanksAndWhateverIsEvaluated) {
  const auto model = [](const Scope& scope, const Inputs& in) {
    const Shape shape{in["x"].dim(0), 1000};
    const Value normal = RandomNormal(scope, shape) + in["x"];
    return Outputs{{"uniform", RandomUniform(scope, shape)},
                   {"normal", normal},
                   {"dice", RandomIntegers(scope, shape, 6)},
                   {"loss", Mean(normal * scope.Parameter("w", {1}, {}))}};
  };
  const Tensors inputs{{"x", Tensor(DType::kF32, {6, 1})}};
  std::vector<Tensors> second_steps(2);
  for (const int ranks : {1, 2}) {
    OnRanks(ranks, [&](const Cluster& cluster) {
      Program program = Must(CpuJob(model).Input("x", {6, 1}).Minimize("loss", Sgd()).Compile(cluster));
      const Tensor first = Must(Must(program.Step(inputs)).Get("normal"));
      if (ranks == 2) Must(program.Evaluate(inputs, 6));
      const Results results = Must(program.Step(inputs));
      EXPECT_NE(ValuesOf(first), ValuesOf(Must(results.Get("normal"))));
      for (const char* name : {"uniform", "normal", "dice"}) {
        if (cluster.rank() == 0) second_steps[ranks - 1][name] = Must(results.Get(name));
      }
    });
  }
  EXPECT_TRUE(Near(second_steps[1], second_steps[0], 0));
  for (const auto& [name, mean, variance] :
       {std::tuple("uniform", 0.5, 1.0 / 12), {"normal", 0, 1}, {"dice", 2.5, 35.0 / 12}}) {
    double sum = 0;
    double squares = 0;
    for (const double value : ValuesOf(second_steps[0].at(name))) {
      sum += value - mean;
      squares += (value - mean) * (value - mean);
    }
    EXPECT_NEAR(sum / 6000 / std::sqrt(variance), 0, 0.05) << name;
    EXPECT_NEAR(squares / 6000 / variance, 1, 0.06) << name;
  }
}

TEST(OwnLoopTest, CutsStagesBetweenScopesThatAreBlocks) {
  const auto plan = [](bool marked) {
    const auto model = [=](const Scope& scope, const Inputs& in) {
      Value x = in["x"];
      for (const char* name : {"encoder", "decoder"}) {
        const Scope block = marked ? scope.Block(name) : scope / name;
        x = nn::Linear(block / "out", Relu(nn::Linear(block / "in", x, 4)), 4);
      }
      return Outputs{{"loss", Mean(x)}};
    };
    return CpuJob(model)
        .Input("x", {4, 4})
        .Minimize("loss", Sgd())
        .Parallelize({.pipeline = 3})
        .Plan(3)
        .status();
  };
  EXPECT_EQ(plan(false), absl::OkStatus());
  EXPECT_TRUE(Refused(plan(true), {"the model has 2"}));
}

}  // namespace
}  // namespace sluice::test

// Layers and losses beside PyTorch's, and what the C++ API offers a loop of one's own.
#include <cmath>

#include "test/job/recipes/recipe.h"

namespace sluice::test {
namespace {

using Given = std::function<Value(const char* name)>;
using Layer = std::function<Value(const Scope&, const Given&)>;

Value JoinedStates(Value output, const std::vector<Value>& states) {
  std::vector<Value> parts{Flatten(output)};
  for (const Value state : states) parts.push_back(Flatten(Transpose(state, {1, 0, 2})));
  return Concat(parts, 1);
}

std::map<std::string, Layer> Layers() {
  std::map<std::string, Layer> layers{
      {"lstm",
       [](const Scope& scope, const Given& in) {
         const nn::Recurrence all =
             nn::Lstm(scope, in("x"), 4,
                      {.layers = 2, .bidirectional = true, .hidden = in("hidden"), .cell = in("cell")});
         return JoinedStates(all.output, {all.hidden, all.cell});
       }},
      {"gru",
       [](const Scope& scope, const Given& in) {
         const nn::Recurrence all = nn::Gru(scope, in("x"), 4);
         return JoinedStates(all.output, {all.hidden});
       }},
      {"silu", [](const Scope&, const Given& in) { return Silu(in("x") * 10); }},
      {"detach", [](const Scope&, const Given& in) { return in("x") * Exp(Detach(in("x"))); }},
      {"bce",
       [](const Scope&, const Given& in) { return BinaryCrossEntropy(in("x") * 20, Sigmoid(in("t"))); }}};
  for (const bool flag : {false, true}) {
    const std::string digit = flag ? "1" : "0";
    layers["pool" + digit] = [=](const Scope&, const Given& in) {
      return nn::AvgPool2d(in("x"), 3, {2, 1}, flag);
    };
    layers["resize" + digit] = [=](const Scope&, const Given& in) {
      return nn::ResizeBilinear(in("x"), 12, 3, flag);
    };
    for (const bool weighted : {false, true}) {
      CrossEntropyOptions options{.label_smoothing = flag ? 0.2 : 0, .class_axis = 1};
      if (weighted) options.class_weights = {1, 3, 0.5};
      const std::string digits = digit + (weighted ? "1" : "0");
      layers["soft" + digits] = [=](const Scope&, const Given& in) {
        return CrossEntropy(in("x"), Softmax(in("t"), 1), options);
      };
      options.ignore = 7;
      layers["labels" + digits] = [=](const Scope& scope, const Given& in) {
        return CrossEntropy(in("x"), scope.Constant(Tensor::Of<int64_t>({2, 4}, {0, 2, 7, 1, 1, 7, 2, 2})),
                            options);
      };
    }
  }
  return layers;
}

TEST(LayersTest, GivePyTorchsValuesAndGradients) {
  const Tensors all = Must(LoadSafetensors("test/job/recipes/files/layers.safetensors"));
  for (const auto& [name, layer] : Layers()) {
    SCOPED_TRACE(name);
    const Tensors own = Below(all, name + "/");
    const auto model = [&](const Scope& scope, const Inputs&) {
      const Value y = layer(scope, [&](const char* input) {
        return scope.Parameter(input, own.at(std::string("first/") + input).shape(), {});
      });
      return Outputs{{"y", y}, {"loss", Sum(y * scope.Constant(own.at("dy")))}};
    };
    Program program = Must(CpuJob(model).Minimize("loss", Sgd()).ReportGradients("*").Compile());
    Must(program.SetWeights(Below(own, "first/")));
    const Results results = Must(program.Step({}));
    for (const auto& [output, expected] : own) {
      if (output == "y" || output.starts_with("gradient/")) {
        EXPECT_TRUE(Near({{output, Must(results.Get(output))}}, {{output, expected}}, 1e-5));
      }
    }
  }
}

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

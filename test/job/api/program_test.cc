#include <cmath>

#include "test/job/api/support.h"

namespace sluice::test {
namespace {

Outputs Line(const Scope& scope, const Inputs& in) {
  const Value y = nn::Linear(scope / "fc", in["x"], 2);
  return {{"y", y}, {"loss", Mean(y * y)}};
}

JobBuilder UntrainedLine() { return CpuJob(Line).Input("x", {8, 3}); }
JobBuilder LineJob() { return UntrainedLine().Minimize("loss", Sgd{.lr = 0.1}); }

Tensors LineWeights(const std::string& prefix = "") {
  return {{prefix + "fc.weight", Tensor::Of<float>({2, 3}, {1, 0, 0, 0, 2, 0})},
          {prefix + "fc.bias", Tensor::Of<float>({2}, {10, 20})}};
}

// Compiles a model of one input "x" [4,6] that trains on what `body` makes of it.
absl::Status StatusOf(const std::function<Value(const Scope&, Value)>& body) {
  const Model model = [&](const Scope& scope, const Inputs& in) -> Outputs {
    return {{"loss", body(scope, in["x"])}};
  };
  return CpuJob(model).Input("x", {4, 6}).Minimize("loss", Sgd{}).Compile().status();
}

TEST(Compile, QuotesTheScopeAndLineOfTheFirstError) {
  const std::string line = "program_test.cc:" + std::to_string(__LINE__ + 2);
  const absl::Status status = StatusOf([](const Scope& scope, Value x) {
    x = nn::Conv2d(scope / "layer2" / 0, Reshape(x, {4, 1, 2, 3}), 8, 5);
    return CrossEntropy(nn::BatchNorm(scope / "bn", nn::MaxPool2d(x, 0)), ArgMax(Flatten(x), 7));
  });
  EXPECT_TRUE(
      Refused(status, {"layer2.0 (" + line + "): Conv2d input [4,1,2,3]", "smaller than the window [5,5]"}));
}

TEST(Compile, RefusesWrongModels) {
  using Body = std::function<Value(const Scope&, Value)>;
  Value stale;
  const std::vector<std::pair<std::string, Body>> cases = {
      {"depends on no parameter",
       [&](const Scope& s, Value x) { return s.Parameter("w", {}, {}), stale = Sum(x); }},
      {"earlier call of the model", [&](const Scope&, Value x) { return x + stale; }},
      {"is unset", [](const Scope&, Value) { return Value(); }},
      {"must be one f32", [](const Scope& s, Value x) { return nn::Linear(s, x, 2); }},
      {"cannot broadcast [4,6] and [5]",
       [](const Scope& s, Value x) { return x * s.Parameter("w", {5}, {}); }},
      {"not f32 and i64", [](const Scope&, Value x) { return x + Cast(x, DType::kI64); }},
      {"0.5 cannot be i64", [](const Scope&, Value x) { return Cast(x, DType::kI64) * 0.5; }},
      {"cannot compute in f64", [](const Scope&, Value x) { return Cast(x, DType::kF64); }},
      {"has no axis 2", [](const Scope&, Value x) { return Sum(x, {2}); }},
      {"distinct axes", [](const Scope&, Value x) { return Sum(x, {1, -1}); }},
      {"24 elements", [](const Scope&, Value x) { return Reshape(x, {5, 5}); }},
      {"the -1", [](const Scope&, Value x) { return Reshape(x, {5, -1}); }},
      {"each axis", [](const Scope&, Value x) { return Transpose(x, {0, 0}); }},
      {"[2, 7) is not within", [](const Scope&, Value x) { return Slice(x, 1, 2, 7); }},
      {"inner sizes 6 and 4", [](const Scope&, Value x) { return MatMul(x, x); }},
      {"negative size", [](const Scope& s, Value x) { return nn::Linear(s, x, -1); }},
      {"more than 2^48", [](const Scope& s, Value x) { return nn::Linear(s, x, int64_t{1} << 62); }},
      {"scope of its own", [](const Scope& s, Value x) { return nn::Linear(s, nn::Linear(s, x, 2), 2); }},
      {"must be integers", [](const Scope&, Value x) { return CrossEntropy(x, Sum(x, {1})); }},
      {"of one shape", [](const Scope&, Value x) { return MeanSquaredError(x, Sum(x, {0})); }},
      {"one value for each channel",
       [](const Scope& s, Value x) { return nn::BatchNorm(s, Reshape(x, {1, 24})); }},
      {"must have 4 axes", [](const Scope&, Value x) { return nn::UpsampleNearest(x, 2); }},
      {"scale is -2", [](const Scope&, Value x) { return nn::UpsampleNearest(x, -2); }},
      {"to [4,1,0,1]",
       [](const Scope&, Value x) { return nn::UpsampleNearest(Reshape(x, {4, 1, 2, 3}), 0.4); }},
      {"rate is 1.5", [](const Scope& s, Value x) { return nn::Dropout(s, x, 1.5); }},
      {"first values are [2]",
       [](const Scope& s, Value) { return s.Parameter("w", {3}, Initializer::Values({DType::kF32, {2}})); }},
      {"engine's own", [](const Scope& s, Value) { return s.Parameter("optimizer/step", {}, {}); }},
      {"at least one tensor", [](const Scope&, Value) { return Concat({}, 0); }},
      {"depth is 19", [](const Scope& s, Value x) { return models::ResNet(s, x, {.depth = 19}); }},
      {"a sample has 6 values", [](const Scope& s, Value x) { return models::Mlp(s, x, {5, 2}); }},
  };
  for (const auto& [message, body] : cases) EXPECT_TRUE(Refused(StatusOf(body), {message}));
}

TEST(Compile, RefusesWrongSettings) {
  const auto status = [](const JobBuilder& job) { return job.Compile().status(); };
  EXPECT_TRUE(Refused(status(UntrainedLine().Minimize("los", Sgd{})), {"\"los\"", "loss, y"}));
  EXPECT_TRUE(Refused(status(UntrainedLine().Minimize("loss", Sgd{.lr = -1})), {"lr is -1"}));
  EXPECT_TRUE(Refused(status(UntrainedLine().Minimize("loss", Sgd{.nesterov = true})), {"momentum"}));
  EXPECT_TRUE(Refused(status(UntrainedLine().Minimize("loss", AdamW{.beta2 = 1})), {"beta2 is 1"}));
  EXPECT_TRUE(
      Refused(status(UntrainedLine().Minimize("loss", Sgd{}, CosineSchedule{})), {"total_steps is 0"}));
  EXPECT_TRUE(Refused(status(LineJob().ClipGradients(0)), {"norm"}));
  EXPECT_TRUE(Refused(status(LineJob().Freeze("fc")), {"\"fc\" matches no parameter", "fc.weight"}));
  EXPECT_TRUE(Refused(status(LineJob().Freeze("*")), {"nothing to train"}));
  EXPECT_TRUE(Refused(status(LineJob().Input("y", {7})), {"one batch size"}));
  EXPECT_TRUE(Refused(status(LineJob().DisablePass("layout")), {"\"layout\"", "fusion"}));
  EXPECT_TRUE(Refused(status(LineJob().MemoryLimit(100)), {"the memory limit is 100 B"}));
  EXPECT_TRUE(Refused(status(LineJob().Prepare(Mode::kTrain, int64_t{1} << 42)), {"TiB", "free memory"}));
}

TEST(Program, TakesAnotherBatchSizeAndSurvivesWrongInputs) {
  Program program = Must(LineJob().Compile());
  Must(program.SetWeights(LineWeights()));
  EXPECT_TRUE(Refused(program.Evaluate({{"x", Noise("x", {3, 4})}}).status(), {"f32[3,4]", "f32[3,3]"}));
  EXPECT_TRUE(Refused(program.Step({{"x", Tensor(DType::kI64, {8, 3})}}).status(), {"i64[8,3]"}));
  EXPECT_TRUE(Refused(program.Step({{"x", Tensor(DType::kF32, {0, 3})}}).status(), {"at least 1"}));
  EXPECT_TRUE(Refused(program.Step({{"z", Noise("x", {8, 3})}}).status(), {"\"z\""}));
  EXPECT_TRUE(Refused(program.Step({}).status(), {"\"x\" is missing"}));
  const Results results = Must(program.Evaluate({{"x", Tensor::Of<float>({2, 3}, {1, 2, 3, 4, 5, 6})}}));
  EXPECT_EQ(ValuesOf(Must(results.Get("y"))), (std::vector<double>{11, 24, 14, 30}));
  EXPECT_TRUE(Refused(results.Number("y").status(), {"[2,2]"}));
  EXPECT_TRUE(Refused(results.Get("lr").status(), {"loss, y"}));
}

TEST(Program, LoadsWeightsUnderWrappersPrefixesAndInOtherFloats) {
  Program program = Must(LineJob().Compile());
  for (const char* prefix : {"module.", "_orig_mod.", "_orig_mod.module."}) {
    Must(program.Step({{"x", Noise("x", {8, 3})}}));
    Tensors weights = LineWeights(prefix);
    weights.begin()->second = weights.begin()->second.Cast(DType::kBF16);
    weights.rbegin()->second = weights.rbegin()->second.Cast(DType::kF16);
    Must(program.SetWeights(weights));
    EXPECT_TRUE(Near(Must(program.Weights()), LineWeights(), 0));
  }
}

TEST(Program, ListsEveryWeightThatDoesNotFitAndChangesNothing) {
  Program program = Must(LineJob().Compile());
  const Tensors before = Must(program.Weights());
  EXPECT_TRUE(Refused(program.SetWeights({{"fc.weight", Noise("w", {3, 2})}, {"head.bias", Noise("b", {2})}}),
                      {"1 missing: fc.bias", "1 not in the model: head.bias",
                       "fc.weight is f32[3,2] but the model's is f32[2,3]"}));
  Tensors twice = LineWeights();
  twice.merge(LineWeights("module."));
  EXPECT_TRUE(Refused(program.SetWeights(twice), {"module.fc.bias"}));
  EXPECT_TRUE(Near(Must(program.Weights()), before, 0));
}

TEST(Program, FoldedValuesFollowTheWeights) {
  const Model model = [](const Scope& scope, const Inputs& in) -> Outputs {
    const Value w = scope.Parameter("w", {1}, Initializer::Constant(3));
    return {{"loss", Sum(in["x"] * (w * w + scope.Constant(Tensor::Of<double>({1}, {1}))))}};
  };
  const Tensors x{{"x", Tensor::Of<float>({1}, {1})}};
  Program program = Must(CpuJob(model).Input("x", {1}).Minimize("loss", Sgd{.lr = 0.25}).Compile());
  EXPECT_EQ(Must(Must(program.Evaluate(x)).Number("loss")), 10);
  Must(program.Step(x));
  EXPECT_EQ(Must(Must(program.Evaluate(x)).Number("loss")), 1.5 * 1.5 + 1);
  Must(program.SetWeights({{"w", Tensor::Of<float>({1}, {4})}}));
  EXPECT_EQ(Must(Must(program.Evaluate(x)).Number("loss")), 17);
}

TEST(Program, StatisticsMayBeSwappedTransposedAndReturned) {
  const Model model = [](const Scope& scope, const Inputs&) -> Outputs {
    const Value a = scope.Statistic("a", {2, 2}, {});
    const Value b = scope.Statistic("b", {2, 2}, {});
    const Value c = scope.Statistic("c", {2, 2}, {});
    scope.Assign("a", b);
    scope.Assign("b", a);
    scope.Assign("c", c + 2 * Transpose(c, {1, 0}));
    return {{"old", a}, {"again", a}, {"change", scope.Statistic("c", {2, 2}, {}) - c}};
  };
  const auto matrix = [](float first) { return Tensor::Of<float>({2, 2}, {first, 2, 3, 4}); };
  Program program = Must(CpuJob(model).Compile());
  Must(program.SetWeights({{"a", matrix(5)}, {"b", matrix(6)}, {"c", matrix(1)}}));
  const Results results = Must(program.Evaluate({}));
  EXPECT_EQ(Must(results.Get("old")).At(0), 5);
  EXPECT_EQ(Must(results.Get("again")).At(0), 5);
  EXPECT_EQ(ValuesOf(Must(results.Get("change"))), (std::vector<double>{2, 6, 4, 8}));
  EXPECT_TRUE(Near(Must(program.Weights()),
                   {{"a", matrix(6)}, {"b", matrix(5)}, {"c", Tensor::Of<float>({2, 2}, {3, 8, 7, 12})}}, 0));
}

TEST(Program, NarrowIntegersWrapBetweenOps) {
  const Model model = [](const Scope&, const Inputs& in) -> Outputs {
    return {{"y", Cast(Cast(in["x"], DType::kU8) + 200, DType::kF32)}};
  };
  Program program = Must(CpuJob(model).Input("x", {2}, DType::kI64).Compile());
  const Results results = Must(program.Evaluate({{"x", Tensor::Of<int64_t>({2}, {257, 100})}}));
  EXPECT_EQ(ValuesOf(Must(results.Get("y"))), (std::vector<double>{201, 44}));
}

TEST(Program, UpsamplesByTheScaleNotTheSize) {
  const Model model = [](const Scope& scope, const Inputs& in) -> Outputs {
    const Value three = scope.Parameter("three", {1, 1, 1, 3}, {});
    return {{"loss", -Sum(nn::UpsampleNearestTo(three, 1, 4))},
            {"widened", nn::UpsampleNearestTo(Slice(in["x"], 3, 0, 3), 1, 4)},
            {"scaled", Slice(nn::UpsampleNearest(in["x"], 2.1), 2, 0, 1)}};
  };
  Program program = Must(CpuJob(model).Input("x", {1, 1, 1, 4}).Minimize("loss", Sgd{.lr = 1}).Compile());
  const Results results = Must(program.Step({{"x", Tensor::Of<float>({1, 1, 1, 4}, {0, 1, 2, 3})}}));
  EXPECT_EQ(ValuesOf(Must(results.Get("widened"))), (std::vector<double>{0, 0, 1, 2}));
  EXPECT_EQ(ValuesOf(Must(results.Get("scaled"))), (std::vector<double>{0, 0, 0, 1, 1, 2, 2, 3}));
  EXPECT_EQ(ValuesOf(Must(program.Weights()).at("three")), (std::vector<double>{2, 1, 1}));
}

TEST(Program, SquaredReluKeepsNan) {
  const Model model = [](const Scope&, const Inputs& in) -> Outputs { return {{"y", SquaredRelu(in["x"])}}; };
  Program program = Must(CpuJob(model).Input("x", {3}).Compile());
  const Tensor y = Must(Must(program.Evaluate({{"x", Tensor::Of<float>({3}, {-2, 3, NAN})}})).Get("y"));
  EXPECT_EQ(y.At(0), 0);
  EXPECT_EQ(y.At(1), 9);
  EXPECT_TRUE(std::isnan(y.At(2)));
}

TEST(Program, FollowsTheSchedule) {
  Program program =
      Must(UntrainedLine()
               .Minimize("loss", Sgd{.lr = 0.1}, CosineSchedule{.total_steps = 100, .warmup_steps = 10})
               .Compile());
  std::vector<double> rates(103);
  for (double& rate : rates) rate = Must(Must(program.Step({{"x", Noise("x", {8, 3})}})).Number("lr"));
  for (const auto& [updates, rate] :
       std::map<int, double>{{0, 0.01}, {9, 0.1}, {10, 0.1}, {55, 0.05}, {100, 0}, {102, 0}}) {
    EXPECT_NEAR(rates[updates], rate, 1e-7) << updates;
  }
}

TEST(Program, DrawsWeightsBySeedAndName) {
  const Model model = [](const Scope& scope, const Inputs&) -> Outputs {
    for (const char* name : {"a", "b"}) scope.Parameter(name, {20000}, Initializer::Normal(1, 2));
    scope.Statistic("dice", {20000}, Initializer::Uniform(1, 7), DType::kI64);
    return {};
  };
  const auto draw = [&](uint64_t seed) { return Must(Must(CpuJob(model).Seed(seed).Compile()).Weights()); };
  const Tensors weights = draw(1);
  EXPECT_TRUE(Near(draw(1), weights, 0));
  EXPECT_NE(draw(2).at("a").At(0), weights.at("a").At(0));
  EXPECT_NE(weights.at("b").At(0), weights.at("a").At(0));
  double squares = 0;
  for (const double value : ValuesOf(weights.at("a"))) squares += (value - 1) * (value - 1);
  EXPECT_NEAR(squares / 20000, 4, 0.2);
  std::map<double, int> faces;
  for (const double value : ValuesOf(weights.at("dice"))) ++faces[value];
  EXPECT_EQ(faces.size(), 6);
  for (int face = 1; face <= 6; ++face) EXPECT_NEAR(faces[face], 3333, 250);
}

TEST(Program, ACallbacksErrorOnOneRankStopsAll) {
  OnRanks(2, [](const Cluster& cluster) {
    Program program = Must(LineJob().Compile(cluster));
    absl::Status status;
    for (int step = 0; step < 100 && status.ok(); ++step) {
      const bool fails = cluster.rank() == 1 && step == 5;
      status = program.Submit({.batch = 8, .load = [fails](int64_t, const Tensors& inputs) {
                                 // The wrong type throws.
                                 if (fails) inputs.at("x").values<int64_t>();
                                 std::ranges::fill(inputs.at("x").values<float>(), 0.0F);
                                 return absl::OkStatus();
                               }});
    }
    EXPECT_NE(status.message().find("f32 was read as i64"), std::string::npos) << status;
    EXPECT_EQ(program.Weights().status(), status);
  });
}

Outputs SmallResNet(const Scope& scope, const Inputs& in) {
  return {{"loss", CrossEntropy(models::ResNet(scope, in["x"], {.depth = 18}), in["y"])}};
}

TEST(Plan, FrozenLayersRunOnSyntheticDataAsOnReal) {
  const JobBuilder job = CpuJob(SmallResNet).Minimize("loss", Sgd{}).Freeze("[bcl]*").SyncBatchNorm();
  const PlanSummary real =
      Must(JobBuilder(job).Input("x", {4, 3, 32, 32}).Input("y", {4}, DType::kI64).Plan(2));
  const PlanSummary synthetic =
      Must(JobBuilder(job)
               .SyntheticInput("x", {4, 3, 32, 32}, DType::kF32, Initializer::Normal(0, 1))
               .SyntheticInput("y", {4}, DType::kI64, Initializer::Uniform(0, 10))
               .Plan(2));
  EXPECT_EQ(synthetic.kernels, real.kernels);
}

TEST(Plan, InitialisationHoldsOneWeightAtATime) {
  const PlanSummary plan =
      Must(CpuJob(SmallResNet).Input("x", {1, 3, 8, 8}).Input("y", {1}, DType::kI64).Plan());
  EXPECT_LT(plan.arena_bytes, plan.variable_bytes / 2);
}

TEST(Plan, CountsWhatAResNetRuns) {
  const Model model = [](const Scope& scope, const Inputs& in) -> Outputs {
    return {{"loss", CrossEntropy(models::ResNet(scope, in["x"]), in["y"])}};
  };
  JobBuilder job = CpuJob(model)
                       .Input("x", {30, 3, 224, 224})
                       .Input("y", {30}, DType::kI64)
                       .Minimize("loss", Sgd{.momentum = 0.9});
  const PlanSummary plan = Must(job.Plan(8));
  constexpr int64_t kParameters = 25'557'032;
  EXPECT_NEAR(plan.variable_bytes, 2 * 4 * kParameters, 1 << 20);
  // For each of 53 layers: 3 convolutions, 4 for batch norm, 3 updates and 2 for statistics.
  EXPECT_NEAR(Must(JobBuilder(job).DisablePass("chains").Plan(8)).kernels, 53 * 12, 40);
  EXPECT_GE(plan.collectives, 4);
  EXPECT_LE(plan.collectives, 7);
  EXPECT_GT(Must(JobBuilder(job).DisablePass("buckets").Plan(8)).collectives, 161);
  EXPECT_GT(Must(JobBuilder(job).DisablePass("memory").Plan(8)).arena_bytes, 2 * plan.arena_bytes);
  EXPECT_EQ(Must(job.Device(DeviceKind::kCuda).Plan(8)).actors, plan.actors + 2) << "copies in and out";
}

TEST(Minimize, IsRefusedASecondTime) {
  const Model model = [](const Scope& scope, const Inputs& in) -> Outputs {
    return {{"critic", Sum(nn::Linear(scope / "d", in["x"], 1))},
            {"maker", Sum(nn::Linear(scope / "g", in["x"], 1))}};
  };
  const JobBuilder job =
      CpuJob(model).Input("x", {2, 2}).Minimize("critic", Sgd{}).Minimize("maker", AdamW{});
  EXPECT_TRUE(Refused(job.Compile().status(), {"Minimize", "\"critic\"", "\"maker\""}));
  EXPECT_TRUE(Refused(job.Plan().status(), {"Minimize"}));
}

}  // namespace
}  // namespace sluice::test

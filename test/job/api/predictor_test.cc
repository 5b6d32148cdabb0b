#include <atomic>
#include <latch>
#include <thread>

#include "job/record/recorder.h"
#include "test/job/api/support.h"

namespace sluice::test {
namespace {

// y[n, o] = sum over i of x[n, i] * weight[o, i], plus bias[o].
Tensor Affine(const Tensor& x, const Tensors& weights) {
  const Tensor& weight = weights.at("weight");
  const int64_t width = x.shape()[1];
  const int64_t features = weight.shape()[0];
  Tensor y(DType::kF32, {x.shape()[0], features});
  for (int64_t at = 0; at < y.size(); ++at) {
    double sum = weights.at("bias").At(at % features);
    for (int64_t i = 0; i < width; ++i)
      sum += x.At(at / features * width + i) * weight.At(at % features * width + i);
    y.values<float>()[at] = static_cast<float>(sum);
  }
  return y;
}

Tensors SomeWeights(const std::string& seed) {
  return {{"weight", Noise(seed + "w", {5, 6})}, {"bias", Noise(seed + "b", {5})}};
}

class PredictorTest : public testing::Test {
 protected:
  Predictor Compile(const Shape& shape = {8, 6}, const PredictorOptions& options = {}) {
    const auto model = [this](const Scope& scope, const Inputs& in) {
      ++recordings_;
      return Outputs{{"y", nn::Linear(scope, in["x"], 5)}, {"total", Sum(in["x"])}};
    };
    Predictor predictor = Must(CpuJob(model).Input("x", shape).CompilePredictor(options));
    Must(predictor.SetWeights(SomeWeights("first")));
    return predictor;
  }

  static testing::AssertionResult IsRight(const Predictor& predictor, int64_t rows,
                                          const std::string& seed = "first") {
    const Tensor x = Noise(std::to_string(rows), {rows, 6});
    const absl::StatusOr<Tensors> outputs = predictor.Run({{"x", x}});
    if (!outputs.ok()) return testing::AssertionFailure() << outputs.status();
    return Near({{"y", outputs->at("y")}}, {{"y", Affine(x, SomeWeights(seed))}}, 1e-5);
  }

  int recordings() const { return recordings_; }

 private:
  std::atomic<int> recordings_ = 0;
};

TEST_F(PredictorTest, TakesAnyBatchAndSurvivesWrongInputs) {
  const Predictor predictor = Compile();
  for (const int64_t rows : {8, 3, 0, 100}) EXPECT_TRUE(IsRight(predictor, rows));
  const std::pair<Tensors, std::string> cases[] = {
      {{{"x", Noise("x", {3, 7})}}, "\"x\" is f32[3,7], but must be f32[any,6]"},
      {{{"x", Noise("x", {6})}}, "is f32[6]"},
      {{{"x", Tensor(DType::kI64, {3, 6})}}, "is i64[3,6]"},
      {{{"x", Tensor(DType::kF32, {3, 6}, nullptr)}}, "its data is null"},
      {{{"z", Noise("x", {3, 6})}}, "no input \"z\"; it has: x"},
      {{}, "\"x\" is missing"}};
  for (const auto& [inputs, message] : cases) {
    EXPECT_TRUE(Refused(predictor.Run(inputs).status(), {message}));
    EXPECT_TRUE(IsRight(predictor, 3));
  }
}

TEST_F(PredictorTest, RefusesABatchThatCannotFit) {
  const Predictor predictor = Compile();
  float never_read = 0;
  const Tensor vast(DType::kF32, {int64_t{1} << 40, 6}, {std::shared_ptr<void>(), &never_read});
  EXPECT_TRUE(Refused(predictor.Run({{"x", vast}}).status(), {"use a smaller batch"}));
  EXPECT_TRUE(IsRight(predictor, 2));
}

TEST_F(PredictorTest, WritesIntoTheCallersBuffers) {
  const Predictor predictor = Compile();
  const Tensor x = Noise("x", {3, 6});
  std::vector<float> memory(17, -7);
  const Tensor y(DType::kF32, {3, 5}, {std::shared_ptr<void>(), &memory[1]});
  Must(predictor.Run({{"x", x}}, {{"y", y}}));
  EXPECT_TRUE(Near({{"y", y}}, {{"y", Affine(x, SomeWeights("first"))}}, 1e-5));
  EXPECT_EQ(memory.front(), -7);
  EXPECT_EQ(memory.back(), -7);
  EXPECT_TRUE(
      Refused(predictor.Run({{"x", x}}, {{"y", Noise("y", {2, 5})}}), {"output \"y\"", "must be f32[3,5]"}));
  EXPECT_TRUE(Refused(predictor.Run({{"x", x}}, {{"z", y}}), {"no output \"z\"; it has: total, y"}));
}

TEST_F(PredictorTest, KeepsThePlansUsedLast) {
  const Predictor predictor = Compile({1, 6}, {.max_plans = 2});
  const std::pair<int64_t, int> rows_and_recordings[] = {{1, 1}, {2, 2}, {1, 2}, {3, 3}, {1, 3}, {2, 4}};
  for (const auto& [rows, count] : rows_and_recordings) {
    EXPECT_TRUE(IsRight(predictor, rows));
    EXPECT_EQ(recordings(), count) << rows;
  }
}

TEST_F(PredictorTest, EveryPlanFollowsNewWeights) {
  Predictor predictor = Compile();
  for (const int64_t rows : {8, 3}) EXPECT_TRUE(IsRight(predictor, rows));
  Must(predictor.SetWeights(SomeWeights("second")));
  EXPECT_TRUE(Refused(predictor.SetWeights({{"bias", Noise("b", {5})}}), {"1 missing: weight"}));
  for (const int64_t rows : {3, 8, 4}) EXPECT_TRUE(IsRight(predictor, rows, "second"));
}

TEST_F(PredictorTest, OpenSizesAreCompiledWhenTheyAreMet) {
  const Predictor predictor = Compile({-1, -1});
  EXPECT_EQ(recordings(), 0);
  EXPECT_TRUE(Refused(predictor.Run({{"x", Noise("x", {2, 7})}}).status(), {"weight is f32[5,6]"}));
  EXPECT_TRUE(IsRight(predictor, 2));
  EXPECT_TRUE(Refused(predictor.Run({{"x", Noise("x", {2, 7})}}).status(), {"both f32[5,6] and f32[5,7]"}));
  EXPECT_TRUE(IsRight(predictor, 4));
}

TEST_F(PredictorTest, ThreadsCallWhilePlansAreEvictedAndWeightsReplaced) {
  Predictor predictor = Compile({1, 6}, {.max_plans = 3});
  const Tensors weights[] = {SomeWeights("first"), SomeWeights("second")};
  std::vector<std::jthread> callers;
  callers.reserve(4);
  for (int caller = 0; caller < 4; ++caller) {
    callers.emplace_back([&, caller] {
      for (int call = 0; call < 40; ++call) {
        const Tensor x = Noise(std::to_string(caller), {1 + (caller + call / 4) % 5, 6});
        const Tensor y = Must(predictor.Run({{"x", x}})).at("y");
        // Never a mixture of the two.
        EXPECT_TRUE(Near({{"y", y}}, {{"y", Affine(x, weights[0])}}, 1e-5) ||
                    Near({{"y", y}}, {{"y", Affine(x, weights[1])}}, 1e-5));
      }
    });
  }
  for (int change = 1; change <= 21; ++change) {
    Must(predictor.SetWeights(weights[change % 2]));
    EXPECT_TRUE(IsRight(predictor, 2, change % 2 == 0 ? "first" : "second"));
  }
}

TEST(Predictor, ACallWithAReadyPlanDoesNotWaitForACompile) {
  std::latch compiling(1);
  std::latch served(1);
  const auto model = [&](const Scope&, const Inputs& in) {
    if (in["x"].dim(0) == 2) {
      compiling.count_down();
      served.wait();
    }
    return Outputs{{"y", -in["x"]}};
  };
  const Predictor predictor = Must(CpuJob(model).Input("x", {1}).CompilePredictor());
  const std::jthread other([&] { EXPECT_TRUE(predictor.Run({{"x", Noise("x", {2})}}).ok()); });
  compiling.wait();
  EXPECT_TRUE(predictor.Run({{"x", Noise("x", {1})}}).ok());
  served.count_down();
}

Outputs ReshapedByAnInput(const Scope& scope, const Inputs& in) {
  const Value rows = in["rows"] * 2;
  Recorder& recorder = Recorder::At(scope);
  const std::optional<Tensor> known = recorder.Evaluate(recorder.Id(rows), "the number of rows");
  return {{"y", Reshape(in["x"], {known ? static_cast<int64_t>(known->At(0)) : 1, -1})}};
}

TEST(Predictor, AnInputThatDecidesAShapeChoosesThePlan) {
  const JobBuilder job = CpuJob(ReshapedByAnInput).Input("x", {1, 12}).Input("rows", {1}, DType::kI64);
  const Predictor predictor = Must(job.CompilePredictor());
  const Tensor rows(DType::kI64, {1});
  const auto run = [&](int64_t half) {
    rows.values<int64_t>()[0] = half;
    return predictor.Run({{"x", Noise("x", {1, 12})}, {"rows", rows}});
  };
  for (const int64_t half : {1, 3, 1})
    EXPECT_EQ(Must(run(half)).at("y").shape(), (Shape{2 * half, 6 / half}));
  EXPECT_TRUE(Refused(run(4).status(), {"[8,-1]"}));
  EXPECT_TRUE(Refused(job.Compile().status(), {"the number of rows must be known", "input \"rows\""}));
}

TEST(Predictor, RefusesAnIndexBeyondItsTable) {
  const auto model = [](const Scope& scope, const Inputs& in) {
    const Tensor table = Tensor::Of<float>({3}, {10, 20, 30});
    return Outputs{{"y", Gather(scope.Parameter("a/table", {3}, Initializer::Values(table)), in["i"], 0)}};
  };
  const Predictor predictor = Must(CpuJob(model).Input("i", {2}, DType::kI64).CompilePredictor());
  EXPECT_TRUE(Refused(predictor.Run({{"i", Tensor::Of<int64_t>({2}, {0, 3})}}).status(),
                      {"index 3 in sample 1", "has 3 entries"}));
  EXPECT_EQ(ValuesOf(Must(predictor.Run({{"i", Tensor::Of<int64_t>({2}, {1, -3})}})).at("y")),
            (std::vector<double>{20, 10}));
}

TEST(Predictor, RefusesWhatOnlyAProgramCanDo) {
  const auto counts = [](const Scope& scope, const Inputs&) {
    scope.Assign("calls", scope.Statistic("calls", {}, {}) + 1);
    return Outputs();
  };
  EXPECT_TRUE(Refused(CpuJob(counts).CompilePredictor().status(), {"assigns to calls"}));
  EXPECT_TRUE(
      Refused(CpuJob(counts).Minimize("loss", Sgd{}).CompilePredictor().status(), {"no use for Minimize"}));
  EXPECT_TRUE(Refused(CpuJob(counts).CompilePredictor({.max_plans = 0}).status(), {"max_plans is 0"}));
}

// The inputs of both draws are constants, and alike.
Outputs TwoDraws(const Scope& scope, const Inputs& in) {
  const Value ones = scope.Constant(Tensor::Of<float>({4000}, std::vector<float>(4000, 1)));
  const Value dropped = nn::Dropout(scope, in["x"], 0.25);
  return {{"a", nn::Dropout(scope, ones, 0.25)},
          {"b", nn::Dropout(scope, ones, 0.25)},
          {"x", dropped},
          {"loss", Sum(dropped * scope.Parameter("w", {}, {}))}};
}

TEST(Dropout, IsNeverFoldedOrMergedAndIgnoresTheRanks) {
  const Tensors batch{{"x", Noise("x", {7, 9})}};
  const auto draws = [&](const Cluster& cluster) {
    Program program = Must(CpuJob(TwoDraws).Input("x", {7, 9}).Minimize("loss", Sgd{}).Compile(cluster));
    Tensors all;
    for (const std::string step : {"1", "2"}) {
      const Results results = Must(program.Step(batch));
      for (const std::string name : {"a", "b", "x"}) all[name + step] = Must(results.Get(name));
    }
    EXPECT_EQ(ValuesOf(Must(Must(program.Evaluate(batch, 7)).Get("x"))), ValuesOf(batch.at("x")));
    return all;
  };
  const Tensors alone = draws({});
  const std::vector<double> first = ValuesOf(alone.at("a1"));
  EXPECT_NE(first, ValuesOf(alone.at("b1")));
  EXPECT_NE(first, ValuesOf(alone.at("a2")));
  const auto zeros = std::ranges::count(first, 0);
  EXPECT_NEAR(zeros, 1000, 110);  // Four standard deviations.
  EXPECT_EQ(zeros + std::ranges::count(first, static_cast<float>(1 / 0.75)), 4000);
  OnRanks(3, [&](const Cluster& cluster) { EXPECT_TRUE(Near(draws(cluster), alone, 0)); });
}

}  // namespace
}  // namespace sluice::test

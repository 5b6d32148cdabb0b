#include <cmath>

#include "test/job/api/support.h"

namespace sluice::test {
namespace {

using Values = std::vector<Value>;
using Function = std::function<Value(const Scope&, Value w)>;

const std::vector<float> kWeights{-1.75, -0.25, 0.5, 2.25};

// Minimises the sum of function(w) * x.
JobBuilder JobOf(const Function& function) {
  const auto model = [function](const Scope& scope, const Inputs& in) -> Outputs {
    const Value y =
        function(scope, scope.Parameter("w", {4}, Initializer::Values(Tensor::Of({4}, kWeights))));
    return {{"y", y}, {"loss", Sum(y * in["x"])}};
  };
  return CpuJob(model).Input("x", {1, 4}).Minimize("loss", Sgd{.lr = 1});
}

struct Found {
  std::vector<double> values;
  std::vector<double> gradient;
};

// With x = 1, 2, 3, 4.
Found StepOnce(const JobBuilder& job) {
  Program program = Must(job.Compile());
  Found found{ValuesOf(Must(Must(program.Step({{"x", Tensor::Of<float>({1, 4}, {1, 2, 3, 4})}})).Get("y"))),
              ValuesOf(Must(program.Weights()).at("w"))};
  for (size_t i = 0; i < kWeights.size(); ++i) found.gradient[i] = kWeights[i] - found.gradient[i];
  return found;
}

JobBuilder JobOf(const CustomOp& op) {
  return JobOf([op](const Scope&, Value w) { return op({w}); });
}

const CustomOp kMish{.name = "mish",
                     .forward = [](const Values& x) { return x[0] * Tanh(Log(1 + Exp(x[0]))); }};

TEST(CustomOp, AnExpressionGetsItsDerivative) {
  const auto mish = [](double x) { return x * std::tanh(std::log1p(std::exp(x))); };
  const Found found = StepOnce(JobOf(kMish));
  for (int i = 0; i < 4; ++i) {
    const double w = kWeights[i];
    EXPECT_NEAR(found.values[i], mish(w), 1e-6);
    EXPECT_NEAR(found.gradient[i], (i + 1) * (mish(w + 1e-6) - mish(w - 1e-6)) / 2e-6, 1e-5);
  }
}

TEST(CustomOp, AnExpressionStoresNoneOfItsSteps) {
  const auto plan = [](const std::function<Value(const Values&)>& activation) {
    const auto model = [&](const Scope& scope, const Inputs& in) -> Outputs {
      Value x = in["x"];
      for (int layer = 0; layer < 8; ++layer) x = activation({nn::Linear(scope / layer, x, 16)});
      return {{"loss", Mean(x)}};
    };
    return Must(
        CpuJob(model).Input("x", {65536, 16}).Minimize("loss", Sgd{.lr = 1}).DisablePass("chains").Plan());
  };
  const PlanSummary as_op = plan(kMish);
  const PlanSummary as_function = plan(kMish.forward);
  constexpr int64_t kActivationBytes = int64_t{65536} * 16 * 4;
  EXPECT_LE(as_op.kernels, as_function.kernels - 8 * int64_t{2});
  EXPECT_LE(as_op.arena_bytes, as_function.arena_bytes - kActivationBytes * 8 * 2);
}

TEST(CustomOp, AnExpressionMayBeLong) {
  const auto flow = [](auto x, const auto& sine) {
    for (int i = 0; i < 100; ++i) x = x + 0.01 * sine(x);
    return x;
  };
  const auto exact = [&](double x) { return flow(x, [](double v) { return std::sin(v); }); };
  const auto forward = [&](const Values& x) { return flow(x[0], [](Value v) { return Sin(v); }); };
  const Found found = StepOnce(JobOf(CustomOp{.name = "flow", .forward = forward}));
  for (int i = 0; i < 4; ++i) {
    const double w = kWeights[i];
    EXPECT_NEAR(found.values[i], exact(w), 1e-4);
    EXPECT_NEAR(found.gradient[i], (i + 1) * (exact(w + 1e-6) - exact(w - 1e-6)) / 2e-6, 1e-3);
  }
}

TEST(CustomOp, ErfAndExpm1AreTheLibrarysFunctions) {
  const Found found = StepOnce(JobOf([](const Scope&, Value w) { return Erf(w) + Expm1(w); }));
  for (int i = 0; i < 4; ++i)
    EXPECT_NEAR(found.values[i], std::erf(kWeights[i]) + std::expm1(kWeights[i]), 1e-5);
}

TEST(CustomOp, AGivenGradientReplacesTheDerivative) {
  const auto straight_through = [](const Values&, Value, Value dy) { return Gradients{dy}; };
  const auto by_floor = [](const Values& x) { return Floor(x[0] + 0.5); };
  const auto by_integers = [](const Values& x) {
    return Cast(Cast(x[0] + 8.5, DType::kI32), DType::kF32) - 8;
  };
  for (const CustomOp& round :
       {CustomOp{"round", by_floor, straight_through}, CustomOp{"round", by_integers, straight_through}}) {
    for (const JobBuilder& job : {JobOf(round), JobOf(round).DisablePass("simplify").DisablePass("fusion")}) {
      const Found found = StepOnce(job);
      EXPECT_EQ(found.values, (std::vector<double>{-2, 0, 1, 2}));
      EXPECT_EQ(found.gradient, (std::vector<double>{1, 2, 3, 4}));
    }
  }
}

TEST(CustomOp, AGradientMayReadConstantsOtherOpsAndInputsThatTheOpDoesNot) {
  const Found found = StepOnce(JobOf([](const Scope& scope, Value w) {
    const CustomOp negate{"negate", [](const Values& x) { return -x[0]; },
                          [](const Values&, Value, Value dy) { return Gradients{-dy}; }};
    const auto gradient = [&](const Values& x, Value, Value dy) {
      return Gradients{negate({dy}) * x[1] + scope.Constant(Tensor::Of<float>({4}, {0, 0, 0, 100})),
                       std::nullopt};
    };
    return CustomOp{"reverse", [](const Values& x) { return x[0]; }, gradient}({w, w * 4});
  }));
  EXPECT_EQ(found.values, (std::vector<double>{-1.75, -0.25, 0.5, 2.25}));
  EXPECT_EQ(found.gradient, (std::vector<double>{7, 2, -6, 64}));
}

TEST(CustomOp, AGivenGradientWorksInMixedPrecision) {
  const CustomOp cube{"cube", [](const Values& x) { return x[0] * x[0] * x[0]; },
                      [](const Values& x, Value, Value dy) { return Gradients{dy * 3 * x[0] * x[0]}; }};
  const auto weights = [](const std::function<Value(const Values&)>& activation, Precision precision) {
    const auto model = [&](const Scope& scope, const Inputs& in) -> Outputs {
      const Value hidden = activation({nn::Linear(scope / "a", in["x"], 16)});
      return {{"loss", CrossEntropy(nn::Linear(scope / "b", hidden, 10), in["y"])}};
    };
    JobBuilder job = CpuJob(model).Input("x", {32, 8}).Input("y", {32}, DType::kI64);
    Program program = Must(job.Minimize("loss", Sgd{.lr = 4}).MixedPrecision(precision).Compile());
    Must(program.Step({{"x", Noise("x", {32, 8})}, {"y", Labels("y", 32)}}));
    return Must(program.Weights());
  };
  const Tensors expected = weights(cube.forward, Precision::kF32);
  for (const Precision precision : {Precision::kBf16, Precision::kF16})
    EXPECT_TRUE(Near(weights(cube, precision), expected, 2e-3));
}

TEST(CustomOp, MistakesAreNamed) {
  const auto same = [](const Values& x) { return x[0] + 0; };
  const auto refused = [](const CustomOp& op, const std::string& rule) {
    return Refused(JobOf(op).Compile().status(), {"custom_op_test.cc:", "the op \"mine\"", rule});
  };
  const auto giving = [&](const std::function<Gradients(Value)>& gradients) {
    return CustomOp{"mine", same, [=](const Values&, Value, Value dy) { return gradients(dy); }};
  };
  EXPECT_TRUE(refused({.name = "mine"}, "no forward function"));
  EXPECT_TRUE(refused(giving([](Value dy) { return Gradients{dy, dy}; }), "for each input: 1, not 2"));
  EXPECT_TRUE(refused(giving([](Value dy) { return Gradients{Slice(dy, 0, 0, 2)}; }), "[2] to its input 0"));
  EXPECT_TRUE(refused(giving([](Value dy) { return Gradients{Cast(dy, DType::kF16)}; }), "gradient f16"));
  EXPECT_TRUE(refused(giving([](Value dy) { return Gradients{OnStage(dy, 0)}; }), "OnStage in its gradient"));
  CustomOp comparing = giving([](Value dy) { return Gradients{dy}; });
  comparing.forward = [](const Values& x) { return Less(x[0], 0); };
  EXPECT_TRUE(refused(comparing, "gives bool"));
  comparing.forward = [](const Values& x) { return Equal(Less(x[0], 0), 2); };
  EXPECT_TRUE(Refused(JobOf(comparing).Compile().status(), {"the number 2 cannot be bool"}));
  EXPECT_TRUE(Refused(JobOf(giving([](Value) { return Gradients{std::nullopt}; })).Compile().status(),
                      {"nothing to train"}));

  const auto gradient_captures = [&](const Scope&, Value w) {
    return giving([w](Value dy) { return Gradients{dy * w}; })({w});
  };
  EXPECT_TRUE(Refused(JobOf(gradient_captures).Compile().status(), {"its gradient function reads a tensor"}));
  const auto forward_captures = [&](const Scope&, Value w) {
    CustomOp op = giving([](Value dy) { return Gradients{dy}; });
    op.forward = [w](const Values& x) { return x[0] * w; };
    return op({w});
  };
  EXPECT_TRUE(Refused(JobOf(forward_captures).Compile().status(), {"its forward function reads a tensor"}));
}

}  // namespace
}  // namespace sluice::test

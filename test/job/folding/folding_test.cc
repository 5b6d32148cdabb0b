// Folding, packing and epilogues change no result.
#include <random>

#include <gmock/gmock.h>
#include "test/job/api/support.h"

namespace sluice::test {
namespace {

Tensor One(const Shape& shape, float value) { return Tensor::Of(shape, std::vector<float>{value}); }

TEST(Folding, LeavesASharedConvolutionAndFollowsNewWeights) {
  for (const bool shared : {false, true}) {
    const Model model = [&](const Scope& scope, const Inputs& in) {
      const Value conv = nn::Conv2d(scope / "conv", in["x"], 1, 1);
      Outputs outputs{{"normalized", nn::BatchNorm(scope / "bn", conv, {.eps = 1})}};
      if (shared) outputs["other"] = conv;
      return outputs;
    };
    Program program = Must(CpuJob(model).Input("x", {1, 1, 1, 1}).Compile());
    const auto expect = [&](float weight, float gamma, double normalized, double other) {
      Must(program.SetWeights({{"conv.weight", One({1, 1, 1, 1}, weight)},
                               {"conv.bias", One({1}, 1)},
                               {"bn.weight", One({1}, gamma)},
                               {"bn.bias", One({1}, 0.5)},
                               {"bn.running_mean", One({1}, 2)},
                               {"bn.running_var", One({1}, 3)}}));
      const Results results = Must(program.Evaluate({{"x", One({1, 1, 1, 1}, 1)}}));
      EXPECT_EQ(Must(results.Number("normalized")), normalized);
      if (shared) {
        EXPECT_EQ(Must(results.Number("other")), other);
      }
    };
    expect(2, 3, 2, 3);
    expect(5, -1, -1.5, 6);
  }
}

TEST(Folding, ScalesWeightsBeforeItRoundsThem) {
  const Model model = [](const Scope& scope, const Inputs& in) -> Outputs {
    const Value y = Relu(nn::BatchNorm(scope / "bn", nn::Conv2d(scope / "conv", in["x"], 2, 1), {.eps = 1}));
    return {{"y", Flatten(nn::MaxPool2d(y, 1))}};
  };
  const JobBuilder job = CpuJob(model).Input("x", {1, 2, 1, 1}).MixedPrecision(Precision::kBf16);
  EXPECT_THAT(Must(job.Plan()).listing, testing::ContainsRegex("conv\\(bf16[^\n]*\n *max_pool"));
  Program program = Must(job.Compile());
  const auto pair = [](float a, float b) { return Tensor::Of({2}, std::vector<float>{a, b}); };
  // bf16 would make 256 of 257, but has 257 * 3 / 2 to within 0.5.
  Must(program.SetWeights({{"conv.weight", Tensor::Of({2, 2, 1, 1}, std::vector<float>{257, 0, 0, 1})},
                           {"conv.bias", pair(1, 1)},
                           {"bn.weight", pair(3, -2)},
                           {"bn.bias", pair(-380, 0)},
                           {"bn.running_mean", pair(1, 0)},
                           {"bn.running_var", pair(3, 3)}}));
  const Results results = Must(program.Evaluate({{"x", Tensor::Of({1, 2, 1, 1}, std::vector<float>{1, 1})}}));
  EXPECT_EQ(ValuesOf(Must(results.Get("y"))), (std::vector<double>{386 - 380, 0}));
}

TEST(Folding, StoresNothingOfAHugeExpansion) {
  const Model model = [](const Scope& scope, const Inputs& in) -> Outputs {
    const Value scalar = scope.Constant(One({}, 2));
    const Value rows = scalar + scope.Constant(Tensor(DType::kF32, {32768, 1}));
    const Value expanded = Exp(rows + Transpose(rows, {1, 0}));
    return {{"y", in["x"] + Sum(-expanded)}};
  };
  const PlanSummary plan = Must(CpuJob(model).Input("x", {1}).Plan());
  EXPECT_LT(plan.peak_bytes - plan.arena_bytes, 1 << 20);
}

TEST(Folding, APieceOfALargeWeightMayNotGrowToItsSize) {
  constexpr int64_t kLength = 1 << 22;
  const Model model = [](const Scope& scope, const Inputs& in) -> Outputs {
    const Value piece = Slice(scope.Parameter("w", {kLength}, {}), 0, 0, 2048);
    return {{"y", in["x"] + Exp(Reshape(piece, {-1, 1}) + piece)}};
  };
  const PlanSummary plan = Must(CpuJob(model).Input("x", {1, 2048, 2048}).Plan());
  EXPECT_LT(plan.peak_bytes - plan.arena_bytes - plan.variable_bytes, 1 << 20);
}

// Channels and sides alike, so that a vector fits any axis.
constexpr int64_t kSide = 4;

Value RandomProduct(const Scope& scope, std::mt19937& random, Value x) {
  const bool bias = random() % 2 == 0;
  const int64_t groups = int64_t{1} << random() % 3;
  const Value line = Reshape(x, {x.dim(0), kSide, -1});
  const Value square = scope.Parameter("square", {kSide, kSide}, Initializer::Constant(0));
  switch (random() % 7) {
    case 0:
      return nn::Conv2d(scope, x, kSide, 3, {.padding = 1, .groups = groups, .bias = bias});
    case 1:
      return nn::ConvTranspose2d(scope, x, kSide, 3, {.padding = 1, .groups = groups, .bias = bias});
    case 2:
      return Reshape(nn::Conv1d(scope, line, kSide, 3, {.padding = 1, .groups = groups, .bias = bias}),
                     x.shape());
    case 3:
      return Reshape(nn::ConvTranspose1d(scope, line, kSide, 1, {.groups = groups, .bias = bias}), x.shape());
    case 4:
      return Transpose(nn::Linear(scope, Transpose(x, {0, 2, 3, 1}), kSide, {.bias = bias}), {0, 3, 1, 2});
    case 5:
      return Transpose(MatMul(x, bias ? square : Transpose(square, {1, 0})), {0, 3, 2, 1});
    default:
      return nn::Linear(scope, x, kSide, {.bias = bias});
  }
}

Value RandomMap(const Scope& scope, std::mt19937& random, Value y, Value earlier) {
  Shape shape(1 + random() % 3, 1);
  shape[0] = kSide;
  const Value vector = scope.Parameter("vector", shape, Initializer::Constant(0));
  switch (random() % 10) {
    case 0:
      return vector - y * 0.5;
    case 1:
      return -y / (2 + vector);
    case 2:
      return y * vector + y;
    case 3:
      return y + vector;
    case 4:
      return earlier + y;
    case 5:
      return Relu(y);
    case 6:
      return Relu(y + earlier);
    case 7:
      return Tanh(y * y);
    default:
      return nn::BatchNorm(scope, y);
  }
}

Model RandomModel(unsigned seed) {
  return [seed](const Scope& scope, const Inputs& in) -> Outputs {
    std::mt19937 random(seed);
    std::vector<Value> values{in["x"]};
    const auto any = [&] { return values[random() % values.size()]; };
    for (int layer = 0; layer < 4; ++layer) {
      values.push_back(RandomProduct(scope / layer, random, values.back()));
      for (auto i = random() % 4; i > 0; --i)
        values.push_back(RandomMap(scope / layer / i, random, values.back(), any()));
    }
    return {{"last", values.back()}, {"inner", any()}};
  };
}

// Twice, with other weights each time.
Tensors Evaluate(unsigned seed, const Cluster& cluster, const std::vector<std::string>& disabled) {
  const Tensor x = Noise("x", {1 + seed % 3, kSide, kSide, kSide});
  JobBuilder job = CpuJob(RandomModel(seed)).Input("x", x.shape());
  for (const std::string& pass : disabled) job.DisablePass(pass);
  Program program = Must(job.Compile(cluster));
  Tensors all;
  for (const std::string round : {"first ", "second "}) {
    Tensors weights = Must(program.Weights());
    for (auto& [name, tensor] : weights) {
      if (tensor.dtype() != DType::kF32) continue;
      tensor = Noise(round + name, tensor.shape());
      for (float& value : tensor.values<float>()) value = value / 2 + (name.ends_with("var") ? 1.0F : 0.0F);
    }
    Must(program.SetWeights(weights));
    const Results results = Must(program.Evaluate({{"x", x}}));
    for (const std::string name : {"last", "inner"}) all[round + name] = Must(results.Get(name));
  }
  return all;
}

TEST(Folding, RandomModelsEvaluateAlikeWithAnyPassesAndRanks) {
  const std::vector<std::string> optional{"simplify", "patterns", "fold", "fusion", "order", "memory"};
  for (unsigned seed = 0; seed < 90; ++seed) {
    SCOPED_TRACE(seed);
    const Tensors plain = Evaluate(seed, Cluster(), optional);
    EXPECT_TRUE(Near(Evaluate(seed, Cluster(), {}), plain, 1e-4));
    const std::string& one = optional[seed / 3 % optional.size()];
    OnRanks(2, [&](const Cluster& cluster) {
      EXPECT_TRUE(Near(Evaluate(seed, cluster, {one}), plain, 1e-4)) << "seed " << seed << " without " << one;
    });
  }
}

}  // namespace
}  // namespace sluice::test

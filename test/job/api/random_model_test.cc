// Seeded random models train alike whatever the optional passes and the ways to spread them.
#include <numeric>
#include <random>

#include "test/job/api/support.h"

namespace sluice::test {
namespace {

constexpr int64_t kSide = 3;  // Channels, height and width alike, so that any two values combine.

Value RandomLayer(const Scope& scope, std::mt19937& random, const std::vector<Value>& values) {
  const auto pick = [&] { return random() % 2 == 0 ? values.back() : values[random() % values.size()]; };
  const Value a = pick();
  const Value b = pick();
  const Initializer uniform = Initializer::Uniform(-1, 1);
  switch (random() % 16) {
    case 0:
      return a + b;
    case 1:
      return Tanh(a * b);
    case 2:
      return Relu(a);
    case 3:
      return nn::Conv2d(scope, a, kSide, 3, {.padding = 1});
    case 4:
      return Relu(nn::BatchNorm(scope, a) + b);
    case 5:
      return nn::BatchNorm(scope, a);
    case 6:
      return nn::Linear(scope, a, kSide);
    case 7:
      return a + Transpose(a, {0, 3, 1, 2});
    case 8:
      return a - Mean(b, {0}, true);
    case 9:
      return a * Sigmoid(Max(b, {0, 2}, true));
    case 10:
      return a * Cos(scope.Parameter("frozen", {kSide, 1}, uniform) * 2);
    case 11:
      return a + scope.Parameter("map", {1, kSide, kSide, kSide}, uniform) *
                     scope.Parameter("gain", {kSide}, uniform);
    case 13:
      return Tanh(Pow(Relu(a), 2));
    case 14:
      return nn::UpsampleNearestTo(nn::UpsampleNearest(a, 2), kSide, kSide) - nn::UpsampleNearest(b, 1.3);
    case 12:
      return a - Slice(b, 0, 0, 1);
    default:
      return Reshape(Softmax(Reshape(a, {-1, kSide}), 1), a.shape());
  }
}

Model RandomModel(unsigned seed) {
  return [seed](const Scope& scope, const Inputs& in) -> Outputs {
    std::mt19937 random(seed);
    std::vector<Value> values{in["x"] * scope.Parameter("frozen", {}, Initializer::Constant(2))};
    for (int layer = 0; layer < 9; ++layer) values.push_back(RandomLayer(scope / layer, random, values));
    const Value decay = scope.Parameter("decay", {kSide}, Initializer::Constant(0.5));
    const int64_t classes = seed % 4 == 3 ? 1024 : 10;  // So many make a head in pieces.
    const Value logits = nn::Linear(scope / "head", Flatten(values.back() * decay), classes);
    return {{"loss", CrossEntropy(logits, in["y"]) + Sum(decay * decay)},
            {"inner", values[random() % values.size()]}};
  };
}

int BatchOf(unsigned seed) { return static_cast<int>(1 + seed % 6); }

Tensors Train(unsigned seed, const Cluster& cluster, const std::vector<std::string>& disabled,
              const Parallel& parallel = {}) {
  const int64_t batch = BatchOf(seed);
  const Tensors inputs{{"x", Noise("x", {batch, kSide, kSide, kSide})}, {"y", Labels("y", batch)}};
  JobBuilder job = CpuJob(RandomModel(seed))
                       .Input("x", inputs.at("x").shape())
                       .Input("y", {batch}, DType::kI64)
                       .Minimize("loss", Sgd{.lr = 0.02, .momentum = 0.9})
                       .Freeze("*frozen")
                       .SyncBatchNorm()
                       .Parallelize(parallel)
                       .Timeout(60);
  if (seed % 3 == 0) job.ClipGradients(1);
  for (const std::string& pass : disabled) job.DisablePass(pass);
  Program program = Must(job.Compile(cluster));
  Must(program.Step(inputs));
  const Results trained = Must(program.Step(inputs));
  const Results evaluated = Must(program.Evaluate(inputs));
  Tensors all = Must(program.Weights());
  all["train loss"] = Must(trained.Get("loss"));
  all["train inner"] = Must(trained.Get("inner"));
  all["eval loss"] = Must(evaluated.Get("loss"));
  all["eval inner"] = Must(evaluated.Get("inner"));
  return all;
}

TEST(RandomModels, TrainAlikeWithAnyPassesAndRanks) {
  const std::vector<std::string> optional{"simplify", "patterns", "fold",   "fusion",
                                          "order",    "buckets",  "memory", "heads"};
  for (unsigned seed = 0; seed < 42; ++seed) {
    const Tensors plain = Train(seed, Cluster(), optional);
    EXPECT_TRUE(Near(Train(seed, Cluster(), {}), plain, 1e-4)) << "seed " << seed;
    OnRanks(3, [&](const Cluster& cluster) {
      EXPECT_TRUE(Near(Train(seed, cluster, {}), plain, 1e-4)) << "seed " << seed;
    });
    const std::string& one = optional[seed % optional.size()];
    OnRanks(2, [&](const Cluster& cluster) {
      EXPECT_TRUE(Near(Train(seed, cluster, {one}), plain, 1e-4)) << "seed " << seed << " without " << one;
    });
  }
}

TEST(RandomModels, TrainAlikeOnAnyLayout) {
  for (unsigned seed = 100; seed < 130; ++seed) {
    std::mt19937 random(seed);
    const auto up_to = [&](int most) { return 1 + static_cast<int>(random() % most); };
    const Parallel parallel{.tensor = up_to(2),
                            .pipeline = up_to(2),
                            .micro_batches = std::gcd(BatchOf(seed), up_to(6)),
                            .shard = static_cast<Shard>(up_to(4) - 1),
                            .recompute = up_to(2) == 1};
    const Tensors plain = Train(seed, Cluster(), {}, {.micro_batches = parallel.micro_batches});
    const std::vector<std::string> optional{"simplify", "patterns", "fold",   "fusion", "prefetch",
                                            "order",    "buckets",  "memory", "heads"};
    const std::vector<std::string> disabled(seed % 2, optional[seed / 2 % optional.size()]);
    OnRanks(up_to(2) * parallel.tensor.value_or(1) * parallel.pipeline.value_or(1),
            [&](const Cluster& cluster) {
              EXPECT_TRUE(Near(Train(seed, cluster, disabled, parallel), plain, 1e-4)) << "seed " << seed;
            });
  }
}

}  // namespace
}  // namespace sluice::test

// What lets a model fit: parameters in 16 bits, and a predictor on several ranks.
#include <cstring>
#include <fstream>

#include "test/job/api/support.h"
#include "test/job/files/scratch.h"

namespace sluice::test {
namespace {

constexpr models::Gpt2Options kStoredGpt2{.layers = 2, .heads = 2, .width = 16, .context = 5, .vocab = 10};

Tensor TokensOf(const std::string& name, int64_t rows, int64_t length) {
  const Tensor labels = Labels(name, rows * length);
  return Tensor::Of<int64_t>({rows, length},
                             {labels.values<int64_t>().begin(), labels.values<int64_t>().end()});
}

Outputs Language(const Scope& scope, const Inputs& in) {
  const Value logits = models::Gpt2(scope, in["x"], kStoredGpt2);
  return {{"logits", logits}, {"loss", CrossEntropy(logits, in["x"])}};
}

JobBuilder LanguageJob() { return CpuJob(Language).Input("x", {4, 5}, DType::kI64); }

// The first ones, with 8 bits of precision.
Tensors RoundedWeights() {
  Tensors weights = Must(Must(LanguageJob().Compile()).Weights());
  for (auto& [name, weight] : weights) weight = weight.Cast(DType::kBF16).Cast(DType::kF32);
  return weights;
}

TEST(StoredParameters, TakeHalfTheRoomAndGiveTheSameResults) {
  const Tensors inputs{{"x", TokensOf("x", 4, 5)}};
  for (const Precision precision : {Precision::kF32, Precision::kBf16}) {
    const auto predict = [&](DType stored) {
      Predictor predictor =
          Must(LanguageJob().MixedPrecision(precision).StoreParameters("*", stored).CompilePredictor());
      Must(predictor.SetWeights(RoundedWeights()));
      return Must(predictor.Run(inputs));
    };
    EXPECT_TRUE(
        Near(predict(DType::kBF16), predict(DType::kF32), precision == Precision::kF32 ? 1e-5 : 1e-2));
  }
  const Model wide = [](const Scope& scope, const Inputs& in) -> Outputs {
    return {{"y", nn::Linear(scope, in["x"], 1024, {.bias = false})}};
  };
  const JobBuilder job = CpuJob(wide)
                             .Input("x", {1, 1024})
                             .MixedPrecision(Precision::kBf16)
                             .StoreParameters("weight", DType::kBF16);
  EXPECT_EQ(Must(job.Plan()).variable_bytes, 2 << 20);
}

constexpr int64_t kFrozenWidth = 256;
constexpr int64_t kFrozenLayers = 8;
constexpr int64_t kFrozenMatrixBytes = 2 * kFrozenWidth * kFrozenWidth;

// Matrices as layers, heads and convolutions read them, after a vector that needs the gradient through them
// all.
Outputs ThroughMatrices(const Scope& scope, const Inputs& in) {
  const Initializer first = Initializer::Normal(0, 0.06);
  const Shape square{kFrozenWidth, kFrozenWidth};
  Value x = in["x"] * scope.Parameter("gain", {kFrozenWidth}, Initializer::Constant(1));
  for (int layer = 0; layer < kFrozenLayers; layer += 4) {
    const auto part = [&](int i) { return scope / "frozen" / (layer + i); };
    x = Tanh(nn::Linear(part(0), x, kFrozenWidth, {.bias = false}));
    x = MatMul(x, part(1).Parameter("weight", square, first)) + x;
    x = MatMul(
        x, Transpose(Reshape(part(2).Parameter("weight", {2, kFrozenWidth / 2, kFrozenWidth}, first), square),
                     {1, 0}));
    x = Reshape(nn::Conv2d(part(3), Reshape(x, {-1, kFrozenWidth, 1, 1}), kFrozenWidth, 1, {.bias = false}),
                x.shape());
  }
  return {{"y", x}, {"loss", Mean(x * x)}};
}

JobBuilder FrozenJob(DType stored) {
  return CpuJob(ThroughMatrices).Input("x", {4, kFrozenWidth}).StoreParameters("frozen.*", stored);
}

TEST(StoredParameters, HaveNoLastingCopyIfFrozen) {
  for (const Precision precision : {Precision::kF32, Precision::kBf16}) {
    JobBuilder job = FrozenJob(DType::kBF16).MixedPrecision(precision);
    const PlanSummary evaluation = Must(job.Plan());
    const PlanSummary training = Must(job.Minimize("loss", Sgd{.lr = 0.1}).Freeze("frozen.*").Plan());
    for (const PlanSummary& plan : {evaluation, training}) {
      // One matrix at a time may be wide, and packed from there.
      EXPECT_LT(plan.peak_bytes - plan.variable_bytes, 5 * kFrozenMatrixBytes) << plan.listing;
      EXPECT_LT(plan.variable_bytes, (kFrozenLayers + 1) * kFrozenMatrixBytes);
    }
  }
}

TEST(StoredParameters, TrainLikeWideOnesIfFrozenOnAnyLayout) {
  for (const DType stored : {DType::kBF16, DType::kF16}) {
    const Tensors weights = Must(Must(FrozenJob(stored).Compile()).Weights());
    const auto train = [&](DType dtype, const Parallel& parallel, const Cluster& cluster) {
      Program program = Must(FrozenJob(dtype)
                                 .Minimize("loss", Sgd{.lr = 10})
                                 .Freeze("frozen.*")
                                 .Parallelize(parallel)
                                 .Compile(cluster));
      Must(program.SetWeights(weights));
      const Tensors inputs{{"x", Noise("x", {4, kFrozenWidth})}};
      Must(program.Step(inputs));
      return Tensors{{"y", Must(Must(program.Evaluate(inputs)).Get("y"))},
                     {"gain", Must(program.Weights()).at("gain")}};
    };
    const Tensors expected = train(DType::kF32, {}, {});
    for (const Parallel& parallel : {Parallel{.micro_batches = 2, .recompute = true},
                                     {.tensor = 2},
                                     {.pipeline = 2, .micro_batches = 2},
                                     {.micro_batches = 2, .shard = Shard::kParameters}}) {
      OnRanks(2, [&](const Cluster& cluster) {
        EXPECT_TRUE(Near(train(stored, parallel, cluster), expected, 1e-5));
      });
    }
  }
}

TEST(StoredParameters, ShareAFrozenTableBetweenStages) {
  const auto loss = [&](DType stored, const Parallel& parallel, const Cluster& cluster) {
    Program program = Must(LanguageJob()
                               .Minimize("loss", Sgd{.lr = 0.5})
                               .Freeze("*.weight")
                               .StoreParameters("*.weight", stored)
                               .Parallelize(parallel)
                               .Compile(cluster));
    Must(program.SetWeights(RoundedWeights()));
    const Tensors inputs{{"x", TokensOf("x", 4, 5)}};
    Must(program.Step(inputs));
    return Tensors{{"loss", Must(Must(program.Step(inputs)).Get("loss"))}};
  };
  const Tensors expected = loss(DType::kF32, {}, {});
  OnRanks(4, [&](const Cluster& cluster) {
    for (const Parallel& parallel : {Parallel{.tensor = 2, .pipeline = 2, .micro_batches = 2},
                                     {.pipeline = 2, .micro_batches = 2, .shard = Shard::kParameters}})
      EXPECT_TRUE(Near(loss(DType::kBF16, parallel, cluster), expected, 1e-5));
  });
}

TEST(StoredParameters, KeepUpdatesThatAreTooSmallForThem) {
  const Model slope = [](const Scope& scope, const Inputs& in) -> Outputs {
    return {{"loss", Sum(in["x"] * scope.Parameter("w", {1}, Initializer::Constant(1)))}};
  };
  Program program = Must(CpuJob(slope)
                             .Input("x", {1})
                             .Minimize("loss", Sgd{.lr = 0x1p-12})
                             .StoreParameters("w", DType::kBF16)
                             .Compile());
  const auto after = [&](int steps) {
    for (int step = 0; step < steps; ++step) Must(program.Step({{"x", Tensor::Of<float>({1}, {1})}}));
    return Must(program.Weights()).at("w");
  };
  EXPECT_EQ(after(7).dtype(), DType::kBF16);
  EXPECT_EQ(after(32).At(0), 1 - 0x1p-7);
  // With the 7 steps that were left over, these would round down.
  Must(program.SetWeights({{"w", Tensor::Of<float>({1}, {1})}}));
  EXPECT_EQ(after(7).At(0), 1);
  Must(program.SetWeights({{"w", Tensor::Of<float>({1}, {1 - 7 * 0x1p-12})}}));
  EXPECT_EQ(after(2).At(0), 1 - 0x1p-8);
}

TEST(StoredParameters, HaveUnroundedGradientsOnAnyLayout) {
  const auto train = [&](DType stored, const Parallel& parallel, const Cluster& cluster) {
    Program program = Must(LanguageJob()
                               .Minimize("loss", Sgd{.lr = 0.5})
                               .StoreParameters("*", stored)
                               .Parallelize(parallel)
                               .Compile(cluster));
    Must(program.SetWeights(RoundedWeights()));
    Must(program.Step({{"x", TokensOf("x", 4, 5)}}));
    Tensors weights = Must(program.Weights());
    for (auto& [name, weight] : weights) weight = weight.Cast(DType::kBF16).Cast(DType::kF32);
    return weights;
  };
  const Tensors expected = train(DType::kF32, {}, {});
  for (const Parallel& parallel : {Parallel{},
                                   {.tensor = 2},
                                   {.pipeline = 2, .micro_batches = 2},
                                   {.shard = Shard::kOptimizer},
                                   {.shard = Shard::kParameters}}) {
    OnRanks(2, [&](const Cluster& cluster) {
      int64_t elements = 0;
      int64_t unequal = 0;
      for (const auto& [name, weight] : train(DType::kBF16, parallel, cluster)) {
        for (int64_t i = 0; i < weight.size(); ++i, ++elements)
          unequal += std::abs(weight.At(i) - expected.at(name).At(i)) > 1e-7 ? 1 : 0;
      }
      // Only sums in another order that lie on a rounding's edge.
      EXPECT_LT(unequal, elements / 500);
    });
  }
}

TEST(StoredParameters, SayWhatIsWrong) {
  Tensors weights = RoundedWeights();
  weights.at("transformer.ln_f.bias").values<float>()[0] = 1e5;
  EXPECT_TRUE(Refused(Must(LanguageJob().StoreParameters("*", DType::kF16).Compile()).SetWeights(weights),
                      {"ln_f.bias has the value 100000", "f16"}));
  EXPECT_TRUE(Refused(LanguageJob().StoreParameters("head*", DType::kF16).Compile().status(),
                      {"\"head*\" matches no parameter"}));
  EXPECT_TRUE(
      Refused(LanguageJob().StoreParameters("*", DType::kU8).Compile().status(), {"u8", "f32, f16 or bf16"}));
}

int64_t PeakResidentBytes() {
  std::ifstream status("/proc/self/status");
  std::string word;
  while (status >> word && word != "VmHWM:") {
  }
  int64_t kibibytes = 0;
  EXPECT_TRUE(status >> kibibytes);
  return kibibytes << 10;
}

using LargeFile = ScratchTest;

TEST_F(LargeFile, IsNeverResidentWhole) {
  // Each weight comes in several pieces.
  const Model mlp = [](const Scope& scope, const Inputs& in) -> Outputs {
    return {{"y", models::Mlp(scope, in["x"], std::vector<int64_t>(17, 1100))}};
  };
  const JobBuilder job = CpuJob(mlp).Input("x", {1, 1100});
  Tensors weights = Must(Must(JobBuilder(job).Seed(5).Compile()).Weights());
  Must(SaveSafetensors("model.safetensors", weights));
  int64_t file_bytes = 0;
  for (auto& [name, weight] : weights) {
    file_bytes += weight.bytes();
    weight = weight.Cast(DType::kF16);
  }
  Program program = Must(JobBuilder(job).StoreParameters("*", DType::kF16).Compile());
  std::ofstream("/proc/self/clear_refs") << 5;  // Forgets the peak so far.
  [[maybe_unused]] const int64_t before = PeakResidentBytes();
  Must(program.LoadWeights("model.safetensors"));
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)  // They hold memory of their own.
  EXPECT_LT(PeakResidentBytes() - before, file_bytes / 3);
#endif
  for (const auto& [name, weight] : Must(program.Weights()))
    EXPECT_EQ(std::memcmp(weight.data(), weights.at(name).data(), weight.bytes()), 0) << name;
}

TEST(ParallelPredictor, GivesWhatOneRankDoes) {
  const JobBuilder job = CpuJob(Language).Input("x", {1, -1}, DType::kI64);
  const Tensors weights = RoundedWeights();
  OnRanks(2, [&](const Cluster& cluster) {
    Predictor alone = Must(job.CompilePredictor());
    Predictor shared = Must(job.CompilePredictor({.max_plans = 2}, cluster));
    Must(alone.SetWeights(weights));
    Must(shared.SetWeights(weights));
    for (const int64_t length : {5, 2, 3, 5}) {
      const Tensors inputs{{"x", TokensOf("x", 3, length)}};
      EXPECT_TRUE(Near(Must(shared.Run(inputs)), Must(alone.Run(inputs)), 1e-5));
    }
    const Tensors outputs{{"loss", Tensor(cluster.rank() == 0 ? DType::kF32 : DType::kI32, {})}};
    EXPECT_TRUE(Refused(shared.Run({{"x", TokensOf("x", 3, 5)}}, outputs), {"must be f32[]"}));
    EXPECT_TRUE(
        Refused(shared.Run({{"x", TokensOf("x", 1 + cluster.rank(), 5)}}).status(), {"the same step"}));
    EXPECT_TRUE(Refused(shared.Run({{"x", TokensOf(cluster.rank() == 0 ? "x" : "y", 3, 5)}}).status(),
                        {"must be equal on all"}));
  });
}

TEST(ParallelPredictor, FitsWhereOneRankDoesNot) {
  const Model mlp = [](const Scope& scope, const Inputs& in) -> Outputs {
    return {{"y", models::Mlp(scope, in["x"], {256, 1024, 256})}};
  };
  for (const DType stored : {DType::kF32, DType::kBF16}) {
    const int64_t weights = SizeOf(stored) * 2 * 256 * 1024;
    const JobBuilder job = CpuJob(mlp)
                               .Input("x", {1, 256})
                               .StoreParameters("*", stored)
                               .MixedPrecision(stored == DType::kF32 ? Precision::kF32 : Precision::kBf16)
                               .DisablePass("fold")
                               .MemoryLimit(weights * 9 / 10);
    EXPECT_TRUE(Refused(job.CompilePredictor().status(), {"memory limit"}));
    OnRanks(4, [&](const Cluster& cluster) { Must(job.CompilePredictor({}, cluster)); });
  }
}

}  // namespace
}  // namespace sluice::test

// Mixed precision through the public API, against what make_expected.py recorded from PyTorch.
#include <cmath>
#include <limits>

#include "absl/strings/str_cat.h"
#include "test/job/api/support.h"

namespace sluice::test {
namespace {

constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

Tensor Expected(const std::string& key) {
  static const Tensors kAll = Must(LoadSafetensors("test/job/precision/expected.safetensors"));
  return kAll.at(key);
}

bool IsStatistic(const std::string& name) {
  return name.find("running_") != std::string::npos || name.ends_with("tracked");
}

Tensor Tokens(const std::string& name, const Shape& shape) {
  const Tensor tokens(DType::kI64, shape);
  const Tensor labels = Labels(name, tokens.size());
  std::ranges::copy(labels.values<int64_t>(), tokens.values<int64_t>().begin());
  return tokens;
}

Value ConvNet(const Scope& scope, Value x) {
  const auto layer = [&](const std::string& number, Value input) {
    const Value y = nn::Conv2d(scope / ("conv" + number), input, 8, 3, {.padding = 1, .bias = false});
    return nn::BatchNorm(scope / ("bn" + number), y);
  };
  x = nn::MaxPool2d(Relu(layer("1", x)), 2);
  x = Relu(layer("2", x) + x);
  x = Tanh(nn::Conv2d(scope / "conv3", x, 16, 3, {.stride = 2}));
  return nn::Linear(scope / "head", nn::GlobalAveragePool(x), 10);
}

Tensors Images(int64_t step) {
  return {{"x", Noise(absl::StrCat("x", step), {15, 3, 12, 12})}, {"y", Labels(absl::StrCat("y", step), 15)}};
}

Value Gpt2(const Scope& scope, Value x) {
  return models::Gpt2(scope, x, {.layers = 2, .heads = 2, .width = 16, .context = 12, .vocab = 10});
}

Tensors Sequences(int64_t step) {
  return {{"x", Tokens(absl::StrCat("x", step), {5, 12})}, {"y", Tokens(absl::StrCat("y", step), {5, 12})}};
}

JobBuilder JobFor(const Model& model, const Tensors& batch, Precision precision) {
  JobBuilder job = CpuJob(model).MixedPrecision(precision);
  for (const auto& [name, tensor] : batch) job.Input(name, tensor.shape(), tensor.dtype());
  return job;
}

struct Case {
  std::string name;
  Value (*network)(const Scope&, Value);
  Tensors (*batch)(int64_t step);
};

struct Spread {
  int ranks = 1;
  Parallel parallel;
};

struct Training {
  std::vector<double> losses;
  std::vector<double> update;  // Of all parameters.
  std::vector<double> logits;  // Of an evaluation afterwards.
};

Training Train(const Case& test, Precision precision, const Spread& spread = {},
               const Cluster& cluster = {}) {
  const Model model = [&](const Scope& scope, const Inputs& in) -> Outputs {
    const Value logits = test.network(scope, in["x"]);
    const Value loss = CrossEntropy(logits, in["y"]);
    return scope.training() ? Outputs{{"loss", loss}} : Outputs{{"logits", logits}};
  };
  Program program = Must(JobFor(model, test.batch(0), precision)
                             .SyncBatchNorm()
                             .Parallelize(spread.parallel)
                             .Minimize("loss", Sgd{.lr = 0.05, .momentum = 0.5})
                             .Compile(cluster));
  Tensors start = Must(program.Weights());
  for (auto& [name, tensor] : start) {
    if (IsStatistic(name)) continue;
    tensor = Noise(name, tensor.shape());
    const bool gain = tensor.shape().size() == 1 && name.ends_with("weight");
    for (float& value : tensor.values<float>()) value = value / 4 + (gain ? 1.0F : 0.0F);
  }
  Must(program.SetWeights(start));

  Training result;
  for (int64_t step = 0; step < 3; ++step)
    result.losses.push_back(Must(Must(program.Step(test.batch(step))).Number("loss")));
  for (const auto& [name, tensor] : Must(program.Weights())) {
    if (IsStatistic(name)) continue;
    EXPECT_EQ(tensor.dtype(), DType::kF32) << name;
    for (int64_t i = 0; i < tensor.size(); ++i) result.update.push_back(tensor.At(i) - start.at(name).At(i));
  }
  const Tensor logits = Must(Must(program.Evaluate(test.batch(3))).Get("logits"));
  EXPECT_EQ(logits.dtype(), DType::kF32);
  result.logits = ValuesOf(logits);
  return result;
}

double RelativeError(const std::vector<double>& actual, const std::vector<double>& expected) {
  double errors = 0;
  double squares = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    errors += std::pow(actual.at(i) - expected[i], 2);
    squares += std::pow(expected[i], 2);
  }
  return std::sqrt(errors / squares);
}

// Rounding errors are not reproducible between programs, but their size is. So the update may stray from that
// of f32 at most twice as far as autocast's does. It must also stray: f32 alone would pass the first check.
void ExpectToFollowF32(const Case& test, const std::vector<Spread>& spreads) {
  const Training exact = Train(test, Precision::kF32);
  EXPECT_LT(RelativeError(exact.losses, ValuesOf(Expected(test.name + ".losses"))), 1e-5);
  for (const Precision precision : {Precision::kBf16, Precision::kF16}) {
    const bool f16 = precision == Precision::kF16;
    const double autocast = Expected(test.name + (f16 ? ".f16_error" : ".bf16_error")).At(0);
    const double rounding = f16 ? 0x1p-11 : 0x1p-8;
    for (const Spread& spread : spreads) {
      OnRanks(spread.ranks, [&](const Cluster& cluster) {
        SCOPED_TRACE(testing::Message() << (f16 ? "f16" : "bf16") << ", spread " << &spread - spreads.data());
        const Training mixed = Train(test, precision, spread, cluster);
        EXPECT_LT(RelativeError(mixed.update, exact.update), 2 * autocast);
        EXPECT_GT(RelativeError(mixed.update, exact.update), rounding / 4);
        EXPECT_LT(RelativeError(mixed.losses, exact.losses), rounding);
        EXPECT_LT(RelativeError(mixed.logits, exact.logits), 4 * rounding + 2 * autocast);
      });
    }
  }
}

TEST(MixedPrecision, AConvNetFollowsF32) { ExpectToFollowF32({"conv_net", ConvNet, Images}, {{1}, {2}}); }

TEST(MixedPrecision, Gpt2FollowsF32) {
  ExpectToFollowF32({"gpt2", Gpt2, Sequences}, {{1},
                                                {2},
                                                {2, {.tensor = 2}},
                                                {2, {.pipeline = 2, .micro_batches = 5}},
                                                {2, {.shard = Shard::kParameters, .recompute = true}}});
}

TEST(MixedPrecision, Tf32IsF32OnACpuAndSaysSo) {
  const Case test{"conv_net", ConvNet, Images};
  EXPECT_EQ(Train(test, Precision::kTf32).update, Train(test, Precision::kF32).update);
  const Model model = [](const Scope&, const Inputs& in) -> Outputs { return {{"y", Relu(in["x"])}}; };
  EXPECT_EQ(Must(JobFor(model, Images(0), Precision::kTf32).Compile()).notices(),
            std::vector<std::string>{"precision tf32 computes in f32 here: a cpu has no tf32 instructions"});
}

// With constant weights, where f32 would fold the batch norms, pack the weights and use epilogues.
TEST(MixedPrecision, APredictorFollowsF32) {
  const auto predict = [](Precision precision) {
    const Model model = [](const Scope& scope, const Inputs& in) -> Outputs {
      return {{"logits", ConvNet(scope, in["x"])}};
    };
    const Tensors batch{{"x", Images(0).at("x")}};
    const Predictor predictor = Must(JobFor(model, batch, precision).CompilePredictor());
    return ValuesOf(Must(predictor.Run(batch)).at("logits"));
  };
  const double error = RelativeError(predict(Precision::kBf16), predict(Precision::kF32));
  EXPECT_LT(error, 0x1p-7);
  EXPECT_GT(error, 0x1p-14);
}

Tensor Column(const std::vector<float>& values) { return Tensor::Of({std::ssize(values), 1}, values); }

// sum(x w * gain), where the weights start at 1.
Outputs Gained(const Scope& scope, const Inputs& in) {
  return {{"loss", Sum(MatMul(in["x"], scope.Parameter("w", {in["x"].dim(1), 1}, Initializer::Constant(1))) *
                       in["gain"])}};
}

Tensors Gains(const std::vector<float>& gains) {
  return {{"x", Column(std::vector<float>(gains.size(), 1))}, {"gain", Column(gains)}};
}

// bf16 has no number between 256 and 258.
TEST(MixedPrecision, SumsWeightGradientsInF32) {
  for (const Spread& spread :
       {Spread{1}, Spread{2}, Spread{1, {.micro_batches = 2}}, Spread{2, {.shard = Shard::kParameters}}}) {
    OnRanks(spread.ranks, [&](const Cluster& cluster) {
      Tensors batch = Gains({256, 1, 0.5, 0.25});
      batch["x"] = Tensor::Of({4, 2}, std::vector<float>(8, 1));
      Program program = Must(JobFor(Gained, batch, Precision::kBf16)
                                 .Parallelize(spread.parallel)
                                 .Minimize("loss", Sgd{.lr = 1})
                                 .Compile(cluster));
      Must(program.Step(batch));
      EXPECT_EQ(Must(program.Weights()).at("w").At(0), 1 - 257.75);
    });
  }
}

TEST(MixedPrecision, KeepsTheTypesThatAModelChose) {
  const Model model = [](const Scope& scope, const Inputs& in) -> Outputs {
    const Value w = scope.Parameter("w", {1, 1}, Initializer::Constant(1));
    const Value lowered = MatMul(in["x"], w);
    scope.Statistic("last", {1, 1}, Initializer::Constant(0));
    scope.Assign("last", lowered);
    const Value own = Cast(in["x"], DType::kF16);
    return {{"lowered", lowered},
            {"joined", Concat({lowered, in["x"]}, 1)},
            {"own", MatMul(own, Cast(w, DType::kF16))},
            {"sum", Cast(lowered, DType::kF16) + own}};
  };
  const float x = 1 + 0x1p-9F;  // Which f16 holds, and bf16 rounds to 1.
  const Tensors batch{{"x", Column({x})}};
  Program program = Must(JobFor(model, batch, Precision::kBf16).Compile());
  const Results results = Must(program.Evaluate(batch));
  const auto expect = [](const Tensor& tensor, DType dtype, const std::vector<double>& values) {
    EXPECT_EQ(tensor.dtype(), dtype);
    EXPECT_EQ(ValuesOf(tensor), values);
  };
  expect(Must(results.Get("lowered")), DType::kF32, {1});
  expect(Must(results.Get("joined")), DType::kF32, {1, x});
  expect(Must(results.Get("own")), DType::kF16, {x});
  expect(Must(results.Get("sum")), DType::kF16, {1 + x});
  expect(Must(program.Weights()).at("last"), DType::kF32, {1});
}

TEST(MixedPrecision, RefusesAProductOfTwoTypes) {
  const Model model = [](const Scope& scope, const Inputs& in) -> Outputs {
    return {{"y", nn::Conv2d(scope, Cast(in["x"], DType::kF16), 2, 1)}};
  };
  EXPECT_TRUE(Refused(JobFor(model, Images(0), Precision::kF16).Compile().status(),
                      {"f16[15,3,12,12] and weight f32[2,3,1,1] must have one type"}));
}

TEST(LossScaling, FollowsGradScaler) {
  Program program =
      Must(JobFor(Gained, Gains({1}), Precision::kF16).Minimize("loss", Sgd{.lr = 1e-3}).Compile());
  const std::map<int, float> gains{{40, kNan}, {100, 4}, {2105, 8}, {2106, 8}};
  std::vector<double> changes;
  for (int step = 0; step < 2110; ++step) {
    const Results results = Must(program.Step(Gains({gains.contains(step) ? gains.at(step) : 1})));
    const double scale = Must(results.Number("loss_scale"));
    if (step == 0 || scale != changes.back())
      changes.insert(changes.end(), {static_cast<double>(step), scale});
  }
  EXPECT_EQ(changes, ValuesOf(Expected("scale_changes")));
  EXPECT_NEAR(Must(program.Weights()).at("w").At(0), Expected("scaled_weight").At(0), 1e-4);
}

TEST(LossScaling, OutlastsALongRunOfNans) {
  Program program =
      Must(JobFor(Gained, Gains({1}), Precision::kF16).Minimize("loss", Sgd{.lr = 0.5}).Compile());
  for (int step = 0; step < 200; ++step) Must(program.Step(Gains({kNan})));
  Must(program.Step(Gains({1})));
  EXPECT_EQ(Must(program.Weights()).at("w").At(0), 0.5);
}

TEST(LossScaling, ClipsTheUnscaledGradients) {
  for (const auto& [gain, weight] : {std::pair{0.125F, 0.875}, std::pair{0.5F, 0.75}}) {
    Program program = Must(JobFor(Gained, Gains({1}), Precision::kF16)
                               .Minimize("loss", Sgd{.lr = 1})
                               .ClipGradients(0.25)
                               .Compile());
    Must(program.Step(Gains({gain})));
    EXPECT_NEAR(Must(program.Weights()).at("w").At(0), weight, 1e-6);
  }
}

// Only the last sample's gradient overflows. The steps after it show that the optimizer's state is untouched:
// they end where a run without it does.
TEST(LossScaling, AnOverflowOnOneRankSkipsTheStepOnAll) {
  const Model model = [](const Scope& scope, const Inputs& in) -> Outputs {
    return {{"loss", CrossEntropy(ConvNet(scope, in["x"]) * in["gain"], in["y"])}};
  };
  const auto batch_of = [](int64_t step, float last_gain = 1) {
    std::vector<float> gains(15, 1);
    gains.back() = last_gain;
    Tensors batch = Images(step);
    batch["gain"] = Column(gains);
    return batch;
  };
  const Optimizer optimizers[] = {AdamW{.lr = 0.01, .eps = 1e-4},
                                  Sgd{.lr = 0.1, .momentum = 0.9, .weight_decay = 0.1}};
  const Parallel layouts[] = {{}, {}, {.shard = Shard::kParameters}, {.pipeline = 2, .micro_batches = 3}};
  for (size_t i = 0; i < std::size(layouts); ++i) {
    OnRanks(2, [&](const Cluster& cluster) {
      SCOPED_TRACE(i);
      const auto train = [&](bool overflows) {
        Program program = Must(JobFor(model, batch_of(0), Precision::kF16)
                                   .Parallelize(layouts[i])
                                   .Minimize("loss", optimizers[i % 2])
                                   .ClipGradients(0.2)
                                   .Compile(cluster));
        Must(program.Step(batch_of(0)));
        if (overflows) {
          const Tensors before = Must(program.Weights());
          EXPECT_TRUE(std::isfinite(Must(Must(program.Step(batch_of(2, 1e4))).Number("loss"))));
          EXPECT_TRUE(Near(Must(program.Weights()), before, 0));
        }
        EXPECT_EQ(Must(Must(program.Step(batch_of(1))).Number("loss_scale")), overflows ? 32768 : 65536);
        return Must(program.Weights());
      };
      const Tensors with_overflow = train(true);
      EXPECT_TRUE(Near(with_overflow, train(false), 1e-5));
    });
  }
}

TEST(LossScaling, RefusesAnOutputOfItsName) {
  const Model model = [](const Scope& scope, const Inputs& in) -> Outputs {
    return {{"loss_scale", Gained(scope, in).at("loss")}};
  };
  EXPECT_TRUE(
      Refused(JobFor(model, Gains({1}), Precision::kF16).Minimize("loss_scale", Sgd{}).Compile().status(),
              {"\"loss_scale\", but training adds one of that name"}));
}

}  // namespace
}  // namespace sluice::test

// Training against what make_expected.py recorded from PyTorch in f64: losses to 1e-3, and weights to 2% of
// their update.
#include <cmath>

#include "absl/strings/str_cat.h"
#include "core/base/hash.h"
#include "job/cuda/loader.h"
#include "test/job/api/support.h"

namespace sluice::test {
namespace {

Tensor Expected(const std::string& key) {
  static const Tensors kAll = Must(LoadSafetensors("test/job/pytorch/expected.safetensors"));
  return kAll.at(key);
}

Tensor FirstValue(const std::string& name, const Tensor& initial) {
  if (name.find("running_") != std::string::npos || name.ends_with("tracked")) return initial;
  const bool matrix = initial.shape().size() >= 2;
  const Tensor tensor = Noise(name, initial.shape());
  const std::span<float> values = tensor.values<float>();
  const double bound =
      std::sqrt(3.0 * static_cast<double>(initial.shape()[0]) / static_cast<double>(values.size()));
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    const double noise = values[i];
    values[i] = static_cast<float>(matrix                   ? noise * bound
                                   : name.ends_with("bias") ? noise / 8
                                                            : initial.At(i) * (1 + noise / 4));
  }
  return tensor;
}

Tensor Ids(const std::string& name, const Shape& shape) {
  return Tensor::Of(shape, ValuesOf(Labels(name, ElementCount(shape)))).Cast(DType::kI64);
}

struct Case {
  std::string name;
  Shape shape;
  std::function<Value(const Scope&, Value)> network;
  Optimizer optimizer;
  Schedule schedule;
  std::function<void(JobBuilder&)> customize = [](JobBuilder& job) { job.SyncBatchNorm(); };
  bool mse = false;
  bool ids = false;  // Each input is a token, and has a target.
  double loss_tolerance = 1e-3;
  // An optimizer that divides by the gradients' size turns one that is only rounding error into a full step.
  bool compares_updates = true;
};

void ExpectUpdates(const Case& test, const Tensors& start, const Tensors& end) {
  const Tensor samples = Expected(test.name + ".updates");
  ASSERT_EQ(std::ssize(end), samples.shape()[0]);
  int64_t row = 0;
  for (const auto& [name, tensor] : end) {
    std::vector<double> update = ValuesOf(tensor);
    const std::vector<double> before = ValuesOf(start.at(name));
    double squares = 0;
    double weight_squares = 0;
    for (size_t i = 0; i < update.size(); ++i) {
      update[i] -= before[i];
      squares += update[i] * update[i];
      weight_squares += before[i] * before[i];
    }
    // Rounding to f32 is no error, even where it is much of a tiny update.
    constexpr double kRounding = 2e-7;
    const double norm = Expected(test.name + ".norms").At(row);
    EXPECT_NEAR(std::sqrt(squares), norm, 0.02 * norm + kRounding * std::sqrt(weight_squares)) << name;
    for (int64_t sample = 0; sample < samples.shape()[1]; ++sample) {
      const int64_t index = sample * 7919 % tensor.size();
      ASSERT_NEAR(update[index], samples.At(row * samples.shape()[1] + sample),
                  0.02 * Expected(test.name + ".largest").At(row) + kRounding * std::abs(before[index]))
          << name << "[" << index << "]";
    }
    ++row;
  }
}

void Train(const Case& test, DeviceKind device, const Cluster& cluster) {
  const int64_t batch = test.shape[0];
  JobBuilder job([&](const Scope& scope, const Inputs& in) -> Outputs {
    const Value output = test.network(scope, in["x"]);
    return {{"loss", test.mse ? MeanSquaredError(output, in["y"]) : CrossEntropy(output, in["y"])}};
  });
  const auto batch_of = [&](int64_t step) -> Tensors {
    const std::string x = absl::StrCat("x", step);
    const std::string y = absl::StrCat("y", step);
    if (test.ids) return {{"x", Ids(x, test.shape)}, {"y", Ids(y, test.shape)}};
    return {{"x", Noise(x, test.shape)}, {"y", test.mse ? Noise(y, {batch, 10}) : Labels(y, batch)}};
  };
  for (const auto& [name, tensor] : batch_of(0)) job.Input(name, tensor.shape(), tensor.dtype());
  test.customize(job.Device(device).Minimize("loss", test.optimizer, test.schedule));
  Program program = Must(job.Compile(cluster));
  Tensors start = Must(program.Weights());
  for (auto& [name, tensor] : start) tensor = FirstValue(name, tensor);
  Must(program.SetWeights(start));

  const Tensor losses = Expected(test.name + ".losses");
  for (int64_t step = 0; step < losses.size(); ++step) {
    const Results results =
        Must(step + 1 < losses.size() ? program.Step(batch_of(step)) : program.Evaluate(batch_of(step)));
    EXPECT_NEAR(Must(results.Number("loss")), losses.At(step), test.loss_tolerance) << "step " << step;
  }
  if (test.compares_updates) ExpectUpdates(test, start, Must(program.Weights()));
}

auto ResNet(int depth) {
  return [depth](const Scope& scope, Value x) {
    return models::ResNet(scope, x, {.depth = depth, .classes = 10, .zero_init_residual = true});
  };
}

Value Mlp(const Scope& scope, Value x) { return models::Mlp(scope, x, {12, 16, 10}); }

Value EveryOp(const Scope& scope, Value x) {
  x = nn::Conv2d(scope / "conv", x, 6, 3, {.stride = 2, .padding = 2, .dilation = 2, .groups = 2});
  x = nn::MaxPool2d(Tanh(x), 2, {.stride = 1});
  x = nn::UpsampleNearestTo(SquaredRelu(nn::UpsampleNearest(nn::UpsampleNearest(x, 2), 1.7)), 5, 3);
  x = MatMul(Transpose(Reshape(x, {x.dim(0), 6, -1}), {0, 2, 1}), scope.Parameter("mix", {6, 8}, {}));
  x = x * Sigmoid(nn::Linear(scope / "inner", x, 8)) + Softmax(x, 1) - Cos(x) / (2 + Sin(x));
  x = Where(Less(x, 0.25), Sqrt(Abs(x) + 1), Pow(Log(Exp(x) + 1), 1.5));
  x = Max(Slice(x, 1, 1, 5), {1}) + Mean(x, {1}) - Minimum(Sum(x, {-2}), 9) / 8;
  return nn::Linear(scope / "head", Relu(nn::BatchNorm(scope / "norm", x - Mean(x, {0}) / 2)), 10,
                    {.bias = false});
}

Value EveryTransformerLayer(const Scope& scope, Value tokens) {
  const auto heads = [](Value y) { return Transpose(Reshape(y, {y.dim(0), y.dim(1), 2, 6}), {0, 2, 1, 3}); };
  const Value x = nn::Embedding(scope / "table", tokens, 10, 12);
  const Value q = heads(nn::RmsNorm(scope / "rms", x, {.eps = 0.1}));
  const Value k = heads(Slice(nn::LayerNorm(scope / "norm", x, {.eps = 0.2, .bias = false}), 1, 0, 3));
  const Value v = heads(Slice(nn::LayerNorm(scope, x, {.weight = false, .bias = false}), 1, 2, 5));
  const Value y = Reshape(Transpose(nn::Attention(scope, q, k, v, {.scale = 0.7}), {0, 2, 1, 3}), x.shape());
  return nn::Linear(scope / "head", nn::Gelu(y) + nn::RmsNorm(scope, x, {.weight = false}), 10);
}

// The other form of GELU would pass the usual tolerance.
constexpr double kTransformerTolerance = 1e-5;

struct Setting {
  DeviceKind device;
  int ranks;
};

class MatchesPyTorch : public testing::TestWithParam<Setting> {
 protected:
  void SetUp() override {
    if (GetParam().device == DeviceKind::kCuda && VisibleGpus() < GetParam().ranks)
      GTEST_SKIP() << "too few GPUs";
  }
  static void Check(const Case& test) {
    OnRanks(GetParam().ranks, [&](const Cluster& cluster) { Train(test, GetParam().device, cluster); });
  }
};

TEST_P(MatchesPyTorch, ResNet18OnOddImages) {
  Check({"resnet18",
         {7, 3, 45, 70},
         ResNet(18),
         Sgd{.lr = 0.01, .momentum = 0.9, .weight_decay = 0.01, .nesterov = true}});
}

TEST_P(MatchesPyTorch, ResNet50) {
  Check({"resnet50", {5, 3, 64, 64}, ResNet(50), Sgd{.lr = 0.002, .momentum = 0.9}});
}

TEST_P(MatchesPyTorch, EveryOp) {
  Check({"every_op", {7, 4, 9, 8}, EveryOp, Sgd{.lr = 0.1, .momentum = 0.5}});
}

TEST_P(MatchesPyTorch, Gpt2OnSequencesShorterThanItsContext) {
  const auto gpt2 = [](const Scope& scope, Value tokens) {
    return models::Gpt2(scope, tokens, {.layers = 2, .heads = 3, .width = 18, .context = 13, .vocab = 11});
  };
  Check({.name = "gpt2",
         .shape = {7, 11},
         .network = gpt2,
         .optimizer = Sgd{.lr = 0.1, .momentum = 0.9},
         .ids = true,
         .loss_tolerance = kTransformerTolerance});
}

TEST_P(MatchesPyTorch, Vit) {
  const auto vit = [](const Scope& scope, Value images) {
    return models::Vit(scope, images,
                       {.layers = 2,
                        .heads = 3,
                        .width = 18,
                        .patch = 4,
                        .image_size = 12,
                        .channels = 2,
                        .classes = 10,
                        .mlp_ratio = 2.6});
  };
  Check({.name = "vit",
         .shape = {7, 2, 12, 12},
         .network = vit,
         .optimizer = Sgd{.lr = 0.05, .momentum = 0.9},
         .loss_tolerance = kTransformerTolerance});
}

TEST_P(MatchesPyTorch, EveryTransformerLayer) {
  Check({.name = "transformer_layers",
         .shape = {7, 5},
         .network = EveryTransformerLayer,
         .optimizer = Sgd{.lr = 0.1},
         .ids = true,
         .loss_tolerance = kTransformerTolerance});
}

TEST_P(MatchesPyTorch, AdamWWithWarmUpAndCosine) {
  Check({.name = "adamw",
         .shape = {7, 12},
         .network = Mlp,
         .optimizer = AdamW{.lr = 0.05, .beta1 = 0.8, .beta2 = 0.99, .weight_decay = 0.3},
         .schedule = CosineSchedule{.total_steps = 12, .warmup_steps = 3},
         .compares_updates = false});
}

TEST_P(MatchesPyTorch, RmsProp) {
  Check({"rmsprop", {7, 12}, Mlp, RmsProp{.eps = 1e-3}});
  Check({"centered_rmsprop",
         {7, 12},
         Mlp,
         RmsProp{.alpha = 0.9, .eps = 1e-3, .weight_decay = 0.1, .momentum = 0.5, .centered = true}});
}

TEST_P(MatchesPyTorch, ClippingWithStepScheduleAndMse) {
  Check({"clipped",
         {7, 12},
         Mlp,
         Sgd{.lr = 1},
         StepSchedule{.step_size = 2, .gamma = 0.5},
         [](JobBuilder& job) { job.ClipGradients(0.1); },
         true});
}

INSTANTIATE_TEST_SUITE_P(, MatchesPyTorch,
                         testing::Values(Setting{DeviceKind::kCpu, 1}, Setting{DeviceKind::kCpu, 3},
                                         Setting{DeviceKind::kCuda, 1}, Setting{DeviceKind::kCuda, 2}),
                         [](const testing::TestParamInfo<Setting>& setting) {
                           return absl::StrCat(setting.param.device == DeviceKind::kCpu ? "Cpu" : "Cuda",
                                               setting.param.ranks);
                         });

TEST(MatchesDdp, WithEachRanksOwnStatisticsAndAFrozenStage) {
  const Case test{"per_rank_norm", {7, 3, 64, 40}, ResNet(18), Sgd{.lr = 0.01}, {}, [](JobBuilder& job) {
                    job.Freeze("layer1.*");
                  }};
  OnRanks(2, [&](const Cluster& cluster) { Train(test, DeviceKind::kCpu, cluster); });
}

TEST(MatchesTorchvision, InNamesAndShapesAtEveryDepth) {
  for (const int depth : {18, 34, 50, 101, 152}) {
    const Model model = [&](const Scope& scope, const Inputs& in) -> Outputs {
      return {{"logits", models::ResNet(scope, in["x"], {.depth = depth})}};
    };
    std::string listing;
    for (const auto& [name, tensor] :
         Must(Must(CpuJob(model).Input("x", {1, 3, 8, 8}).Compile()).Weights())) {
      absl::StrAppend(&listing, name, ToString(tensor.shape()));
    }
    EXPECT_EQ(StableHash(listing) >> 1, Expected(absl::StrCat("names", depth)).values<int64_t>()[0]) << depth;
  }
}

}  // namespace
}  // namespace sluice::test

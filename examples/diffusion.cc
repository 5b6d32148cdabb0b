// Trains a small diffusion model on Fashion-MNIST, and draws a sheet of samples with its averaged weights.
//
//   ./sluice launch -- //examples:diffusion FASHION_MNIST_FOLDER runs/diffusion [STEPS]
#include <cmath>
#include <iostream>
#include <numbers>
#include <random>

#include "sluice/sluice.h"

namespace {

using sluice::Scope;
using sluice::Value;
namespace nn = sluice::nn;

constexpr int64_t kWidth = 32;
constexpr int64_t kSamples = 64;
constexpr int kSamplingSteps = 50;
constexpr double kQuarterTurn = std::numbers::pi / 2;

Value Block(const Scope& scope, Value x, Value time) {
  const int64_t channels = x.dim(1);
  Value y =
      nn::Conv2d(scope / "conv1", Silu(nn::GroupNorm(scope / "norm1", x, 4)), channels, 3, {.padding = 1});
  y = nn::GroupNorm(scope / "norm2", y, 4) +
      Reshape(nn::Linear(scope / "time", time, channels), {-1, channels, 1, 1});
  return x + nn::Conv2d(scope / "conv2", Silu(y), channels, 3, {.padding = 1});
}

// A noisy image is cos(angle) * image + sin(angle) * noise. This U-Net predicts its derivative by the angle.
Value Velocity(const Scope& scope, Value noisy, Value angle) {
  const Value waves = Reshape(angle, {-1, 1}) * Cast(sluice::Arange(16) + 1, sluice::DType::kF32);
  const Value time =
      Silu(nn::Linear(scope / "time", sluice::Concat({Sin(waves), Cos(waves)}, 1), 2 * kWidth));
  const Value fine = Block(scope / "down" / 0,
                           nn::Conv2d(scope / "stem", noisy, kWidth, 4, {.stride = 2, .padding = 1}), time);
  Value x = nn::Conv2d(scope / "shrink", fine, 2 * kWidth, 3, {.stride = 2, .padding = 1});
  for (int i = 0; i < 2; ++i) x = Block(scope / "middle" / i, x, time);
  x = Block(scope / "up" / 0, fine + nn::ResizeBilinear(nn::Conv2d(scope / "grow", x, kWidth, 1), 14, 14),
            time);
  x = nn::ConvTranspose2d(scope / "unstem", Silu(x), kWidth / 2, 2, {.stride = 2});
  return nn::Conv2d(scope / "head",
                    Silu(x + nn::Conv2d(scope / "skip", noisy, kWidth / 2, 3, {.padding = 1})), 1, 3,
                    {.padding = 1});
}

sluice::Outputs Loss(const Scope& scope, const sluice::Inputs& in) {
  const Value image = in["input"];
  const Value angle = RandomUniform(scope, {image.dim(0), 1, 1, 1}) * kQuarterTurn;
  const Value noise = RandomNormal(scope, image.shape());
  const Value velocity = Velocity(scope, Cos(angle) * image + Sin(angle) * noise, angle);
  return {{"loss", MeanSquaredError(velocity, Cos(angle) * noise - Sin(angle) * image)}};
}

// One step back towards an image, as in DDIM.
sluice::Outputs Denoise(const Scope& scope, const sluice::Inputs& in) {
  const Value velocity = Velocity(scope, in["noisy"], BroadcastTo(in["angle"], {kSamples}));
  constexpr double kTurn = kQuarterTurn / kSamplingSteps;
  return {{"noisy", std::cos(kTurn) * in["noisy"] - std::sin(kTurn) * velocity}};
}

// value() throws an error that the engine returned.
absl::Status TrainAndDraw(const std::string& data, const std::string& out, int64_t steps) {
  const auto images = [&](const std::string& set) {
    return sluice::sources::Idx(data + "/" + set + "-images-idx3-ubyte.gz",
                                data + "/" + set + "-labels-idx1-ubyte.gz", {.mean = {0.5}, .std = {0.5}});
  };
  sluice::JobBuilder job(Loss);
  job.Minimize("loss", sluice::AdamW{.lr = 3e-3}, sluice::CosineSchedule{steps, steps / 20}).Average(0.99);
  job.Entry("denoise", Denoise).Input("noisy", {kSamples, 1, 28, 28}).SharedInput("angle", {1}).FromAverage();
  const sluice::Cluster cluster = sluice::Cluster::FromEnvironment();
  const sluice::TrainerOptions options{
      .out = out,
      .data = {.train = images("train"), .eval = images("t10k"), .batch = 64, .eval_samples = 1024},
      .steps = steps,
      .eval_every = 1000,
      .resume = true};
  sluice::Program program = sluice::Train(job, options, cluster).value();

  sluice::Tensor sheet(sluice::DType::kF32, {kSamples, 1, 28, 28});
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): every rank needs the same noise.
  std::normal_distribution<float> normal;
  for (float& pixel : sheet.values<float>()) pixel = normal(random);
  for (int step = kSamplingSteps; step > 0; --step) {
    const auto angle = static_cast<float>(kQuarterTurn * step / kSamplingSteps);
    sheet = program.Call("denoise", {{"noisy", sheet}, {"angle", sluice::Tensor::Of<float>({1}, {angle})}})
                .value()
                .Get("noisy")
                .value();
  }
  return cluster.rank() == 0 ? sluice::SaveImageSheet(out + "/samples.png", sheet, -1, 1) : absl::OkStatus();
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc < 3) throw std::invalid_argument("usage: diffusion FASHION_MNIST_FOLDER OUT [STEPS]");
  const absl::Status status = TrainAndDraw(argv[1], argv[2], argc > 3 ? std::stoll(argv[3]) : 3000);
  if (!status.ok()) std::cerr << status.message() << "\n";
  return status.ok() ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}

// Trains a GAN on Fashion-MNIST, with two optimizers in one program, and draws a sheet of samples.
//
//   ./sluice launch -- //examples:gan FASHION_MNIST_FOLDER runs/gan [STEPS]
#include <iostream>

#include "sluice/sluice.h"

namespace {

using sluice::Scope;
using sluice::Value;
namespace nn = sluice::nn;

constexpr int64_t kBatch = 64;
constexpr int64_t kWidth = 32;

Value Generate(const Scope& scope, int64_t count) {
  Value x = Reshape(nn::Linear(scope / "project", RandomNormal(scope, {count, 64}), 2 * kWidth * 7 * 7),
                    {count, -1, 7, 7});
  x = Relu(nn::BatchNorm(scope / "norm1", x));
  x = Relu(nn::BatchNorm(scope / "norm2",
                         nn::ConvTranspose2d(scope / "up1", x, kWidth, 4, {.stride = 2, .padding = 1})));
  return Tanh(nn::ConvTranspose2d(scope / "up2", x, 1, 4, {.stride = 2, .padding = 1}));
}

// A logit for each image being real.
Value Judge(const Scope& scope, Value x) {
  for (int layer = 0; layer < 2; ++layer) {
    x = nn::Conv2d(scope / "down" / layer, x, kWidth << layer, 4, {.stride = 2, .padding = 1});
    x = Maximum(x, 0.2 * x);
  }
  return nn::Linear(scope / "head", Flatten(x), 1);
}

Value LossOfCalling(Value logits, double real) {
  return BinaryCrossEntropy(logits, Detach(logits) * 0 + real);
}

sluice::Outputs JudgeStep(const Scope& scope, const sluice::Inputs& in) {
  const Value fakes = Detach(Generate(scope / "generator", in["input"].dim(0)));
  return {{"loss", LossOfCalling(Judge(scope / "judge", in["input"]), 1) +
                       LossOfCalling(Judge(scope / "judge", fakes), 0)}};
}

sluice::Outputs GeneratorStep(const Scope& scope, const sluice::Inputs& in) {
  return {
      {"loss", LossOfCalling(Judge(scope / "judge", Generate(scope / "generator", in["input"].dim(0))), 1)}};
}

sluice::Outputs Draw(const Scope& scope, const sluice::Inputs& /*in*/) {
  return {{"images", Generate(scope / "generator", kBatch)}};
}

// value() throws an error that the engine returned.
absl::Status TrainAndDraw(const std::string& data, const std::string& out, int64_t steps) {
  const sluice::Adam adam{.lr = 5e-4, .beta1 = 0.5};
  sluice::JobBuilder job(JudgeStep);
  job.Minimize("loss", adam);
  job.Entry("generator", GeneratorStep).Minimize("loss", adam).Trainable("generator.*").Average(0.99);
  job.Entry("draw", Draw).FromAverage();
  const sluice::OpenedSource images =
      sluice::sources::Idx(data + "/train-images-idx3-ubyte.gz", data + "/train-labels-idx1-ubyte.gz",
                           {.mean = {0.5}, .std = {0.5}});
  const sluice::Cluster cluster = sluice::Cluster::FromEnvironment();
  sluice::Program program =
      sluice::Train(job,
                    {.out = out, .data = {.train = images, .batch = kBatch}, .steps = steps, .resume = true},
                    cluster)
          .value();
  const sluice::Tensor sheet = program.Call("draw", {}).value().Get("images").value();
  return cluster.rank() == 0 ? sluice::SaveImageSheet(out + "/samples.png", sheet, -1, 1) : absl::OkStatus();
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc < 3) throw std::invalid_argument("usage: gan FASHION_MNIST_FOLDER OUT [STEPS]");
  const absl::Status status = TrainAndDraw(argv[1], argv[2], argc > 3 ? std::stoll(argv[3]) : 3000);
  if (!status.ok()) std::cerr << status.message() << "\n";
  return status.ok() ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}

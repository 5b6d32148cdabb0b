// Fits a small network to sin(3x), saves its weights as wave.safetensors, and predicts from that file.
//
//   build/fit_wave
//   sluice launch --nproc-per-node 2 -- build/fit_wave
#include <dlpack/dlpack.h>

#include <algorithm>
#include <cmath>
#include <iostream>
#include <vector>

#include "sluice/sluice.h"

namespace {

constexpr int64_t kBatch = 128;
constexpr int64_t kSteps = 500;
constexpr const char* kWeightsFile = "wave.safetensors";

float Wave(float x) { return std::sin(3 * x); }

void Check(const absl::Status& status) {
  if (!status.ok()) throw absl::BadStatusOrAccess(status);
}

// An op of this program's own. Without `gradient`, that would be derived.
const sluice::CustomOp kSoftsign{
    .name = "softsign",
    .forward = [](const std::vector<sluice::Value>& x) { return x[0] / (1 + Abs(x[0])); },
    .gradient = [](const std::vector<sluice::Value>& /*x*/, sluice::Value y,
                   sluice::Value dy) { return sluice::Gradients{dy * (1 - Abs(y)) * (1 - Abs(y))}; }};

sluice::Value Net(const sluice::Scope& scope, sluice::Value x) {
  x = sluice::Tanh(sluice::nn::Linear(scope / "fc1", x, 32));
  x = kSoftsign({sluice::nn::Linear(scope / "fc2", x, 32)});
  return sluice::nn::Linear(scope / "fc3", x, 1);
}

// Evenly spaced over [-1, 1].
sluice::Tensors Samples() {
  const sluice::Tensor x(sluice::DType::kF32, {kBatch, 1});
  const sluice::Tensor y(sluice::DType::kF32, {kBatch, 1});
  for (int64_t row = 0; row < kBatch; ++row) {
    x.values<float>()[row] = 2.0F * row / (kBatch - 1) - 1;
    y.values<float>()[row] = Wave(x.values<float>()[row]);
  }
  return {{"x", x}, {"y", y}};
}

// Every rank passes the whole batch, and computes its share of the rows.
sluice::Tensors Train(const sluice::Cluster& cluster) {
  const auto model = [](const sluice::Scope& scope, const sluice::Inputs& in) -> sluice::Outputs {
    return {{"loss", sluice::MeanSquaredError(Net(scope, in["x"]), in["y"])}};
  };
  sluice::Program program = sluice::JobBuilder(model)
                                .Input("x", {kBatch, 1})
                                .Input("y", {kBatch, 1})
                                .Minimize("loss", sluice::AdamW{.lr = 0.02}, sluice::CosineSchedule{kSteps})
                                .Compile(cluster)
                                .value();
  const sluice::Tensors samples = Samples();
  for (int64_t step = 1; step <= kSteps; ++step) {
    const sluice::Results results = program.Step(samples).value();
    if (step % 100 == 0 && cluster.rank() == 0) {
      std::cout << "step " << step << "  loss " << results.Number("loss").value() << "\n";
    }
  }
  return program.Weights().value();
}

// Gives the largest error.
double Predict(const sluice::Tensors& weights) {
  const auto model = [](const sluice::Scope& scope, const sluice::Inputs& in) -> sluice::Outputs {
    return {{"y", Net(scope, in["x"])}};
  };
  sluice::Predictor predictor = sluice::JobBuilder(model).Input("x", {-1, 1}).CompilePredictor().value();
  Check(predictor.SetWeights(weights));

  // The inputs come as another library would hand them over, through DLPack.
  std::vector<float> x = {-0.9F, -0.5F, 0.1F, 0.7F};
  int64_t shape[] = {4, 1};
  DLManagedTensor lent{{x.data(), {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape, nullptr, 0}, nullptr, nullptr};
  const sluice::Tensor y = predictor.Run({{"x", sluice::FromDLPack(&lent).value()}}).value().at("y");
  double error = 0;
  for (int64_t row = 0; row < y.size(); ++row) {
    std::cout << "x " << x[row] << "  predicted " << y.At(row) << "  true " << Wave(x[row]) << "\n";
    error = std::max(std::abs(y.At(row) - Wave(x[row])), error);
  }
  return error;
}

}  // namespace

// value() and Check throw an error that the engine returned.
int main() {
  try {
    const sluice::Cluster cluster = sluice::Cluster::FromEnvironment();
    const sluice::Tensors weights = Train(cluster);
    if (cluster.rank() != 0) return 0;
    Check(sluice::SaveSafetensors(kWeightsFile, weights));
    const double error = Predict(sluice::LoadSafetensors(kWeightsFile).value());
    std::cout << "ranks " << cluster.size() << "  largest error " << error << "\n";
  } catch (const absl::BadStatusOrAccess& error) {
    std::cerr << error.status().message() << "\n";
    return 1;
  }
}

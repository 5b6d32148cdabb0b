// Trains a model of its own, on any number of ranks, to tell whether a point lies inside a circle.
//
//   ./sluice launch --nproc-per-node 2 -- //examples:train_mlp
#include <cmath>
#include <iostream>
#include <random>

#include "sluice/sluice.h"

namespace {

constexpr int64_t kBatch = 256;
constexpr int64_t kSteps = 300;

// Written for one device. The compiler splits the batch over the ranks and sums their gradients.
sluice::Outputs Mlp(const sluice::Scope& scope, const sluice::Inputs& in) {
  const sluice::Value hidden = sluice::Relu(sluice::nn::Linear(scope / "fc1", in["point"], 64));
  const sluice::Value logits = sluice::nn::Linear(scope / "fc2", hidden, 2);
  return {{"loss", sluice::CrossEntropy(logits, in["inside"])},
          {"correct", sluice::CountCorrect(logits, in["inside"])}};
}

// Every rank draws the same batch, and the program takes this rank's rows from it.
sluice::Tensors DrawBatch(std::mt19937& random) {
  const sluice::Tensor point(sluice::DType::kF32, {kBatch, 2});
  const sluice::Tensor inside(sluice::DType::kI64, {kBatch});
  std::uniform_real_distribution<float> coordinate(-1, 1);
  for (int64_t row = 0; row < kBatch; ++row) {
    const float x = point.values<float>()[2 * row] = coordinate(random);
    const float y = point.values<float>()[2 * row + 1] = coordinate(random);
    inside.values<int64_t>()[row] = std::hypot(x, y) < 0.8F ? 1 : 0;
  }
  return {{"point", point}, {"inside", inside}};
}

// value() throws an error that the engine returned.
void Train(const sluice::Cluster& cluster) {
  sluice::Program program = sluice::JobBuilder(Mlp)
                                .Input("point", {kBatch, 2})
                                .Input("inside", {kBatch}, sluice::DType::kI64)
                                .Minimize("loss", sluice::AdamW{.lr = 0.02}, sluice::CosineSchedule{kSteps})
                                .Prepare(sluice::Mode::kEvaluate, kBatch)
                                .Compile(cluster)
                                .value();
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): every rank must draw the same.
  for (int64_t step = 1; step <= kSteps; ++step) {
    const sluice::Results results = program.Step(DrawBatch(random)).value();
    // Steps overlap as long as nobody reads their results.
    if (step % 50 == 0 && cluster.rank() == 0) {
      std::cout << "step " << step << "  loss " << results.Number("loss").value() << "\n";
    }
  }
  const double correct = program.Evaluate(DrawBatch(random)).value().Number("correct").value();
  if (cluster.rank() == 0) {
    std::cout << "ranks " << cluster.size() << "  accuracy " << correct / kBatch << "\n";
  }
}

}  // namespace

int main() {
  try {
    Train(sluice::Cluster::FromEnvironment());
  } catch (const absl::BadStatusOrAccess& error) {
    std::cerr << error.status().message() << "\n";
    return 1;
  }
}

// Trains a ResNet through the public API, with a thread for each rank.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "job/builder.h"
#include "job/models/models.h"
#include "test/gpu_sim/simulation.h"

namespace sluice::gpu_sim {

// By default a small one, with an odd batch and every kind of kernel that ResNet-50 has.
struct ResNetJob {
  models::ResNetOptions model{.depth = 18, .classes = 5, .blocks = {1, 1}, .width = 8};
  int64_t batch = 7;
  int64_t image_size = 18;
  int ranks = 2;
  int steps = 5;
  Optimizer optimizer = Sgd{.lr = 0.05, .momentum = 0.9, .weight_decay = 1e-4};
  Precision precision = Precision::kF32;
  bool sync_batch_norm = false;
  bool evaluates = true;  // One batch, after the training steps.
  bool reads_weights = false;
  bool traces = false;
  std::optional<int> failing_step;  // Of the last rank's loader.
};

struct Outcome {
  std::vector<absl::Status> statuses;       // By rank.
  std::vector<std::vector<double>> losses;  // By rank and step.
  Tensors weights;
  std::string trace;
  Counts stepping;  // From the first step to the last.
};

// On the simulated GPUs, which are warm from the first step to the last; or on the CPU if there are none.
Outcome Train(const ResNetJob& job, Simulation* simulation);

}  // namespace sluice::gpu_sim

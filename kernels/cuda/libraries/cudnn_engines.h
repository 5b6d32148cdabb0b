// Finds the engines that can run one of cuDNN's operation graphs, and makes their plans.
#pragma once

#include <string>
#include <vector>

#include "kernels/cuda/libraries/cudnn_descriptor.h"
#include "kernels/cuda/runtime/tuning.h"

namespace sluice::cuda {

// With its version.
std::string CudnnName();

struct TensorBinding {
  Place place;
  float constant = 0;  // If it has no place.
  int64_t id = 0;
};

struct BoundGraph {
  Descriptor graph;
  std::vector<TensorBinding> bindings;
  int64_t kept_bytes = 0;  // At the workspace's start, which cuDNN may not use.
  bool true_f32 = false;
  bool may_vary = false;  // In its bits, between runs.
};

// In the heuristics' order, those that are as exact as the graph asks. At least one.
absl::StatusOr<std::vector<Candidate>> EnginesFor(const Preparation& preparation, const BoundGraph& bound);

}  // namespace sluice::cuda

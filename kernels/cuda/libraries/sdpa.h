// cuDNN's scaled dot-product attention and its gradient, through NVIDIA's cudnn-frontend.
#pragma once

#include <compare>
#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <unordered_map>
#include <vector>

#include "absl/status/statusor.h"

struct cudnnContext;

namespace sluice::cuda {

struct Sdpa {
  // Those that are present say what is computed. Up to kDv they are in the op's order: inputs, then outputs.
  enum Operand : int64_t {
    kQ = 1,
    kK,
    kV,
    kY,
    kLogSums,  // f32
    kDy,
    kDq,
    kDk,
    kDv,
    kBias,  // Added to the scores.
    kSeed,  // These two are dropout's, and one i64 each.
    kSeedOffset,
  };
  // Of four axes.
  struct Form {
    std::vector<int64_t> shape;
    std::vector<int64_t> strides;

    auto operator<=>(const Form&) const = default;
  };

  std::map<Operand, Form> operands;
  bool bf16 = false;  // Or else f16.
  float scale = 1;
  bool causal = false;  // Query t sees keys up to t.
  int64_t window = 0;   // If causal and not 0, it sees only so many.
  float dropout = 0;
  bool repeatable = false;
  int architecture = 0;
  int64_t workspace_bytes = 0;  // The most that a plan may need.

  auto operator<=>(const Sdpa&) const = default;
};

struct SdpaPlan {
  using Addresses = std::unordered_map<int64_t, void*>;  // By operand, and aligned to 16 bytes.

  std::string name;  // The engine's, with its settings.
  // Only queues work. The plan must outlast any CUDA graph that captures it.
  std::function<absl::Status(cudnnContext*, Addresses&, void* workspace)> execute;
};

// Compiles the first engine of cuDNN's suggestions that is exact enough and fits the workspace.
absl::StatusOr<SdpaPlan> BuildSdpaPlan(const Sdpa& sdpa, cudnnContext* handle);

}  // namespace sluice::cuda

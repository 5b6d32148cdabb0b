// Scratch memory on which a kernel can be run while it is prepared.
#pragma once

#include <vector>

#include "kernels/cuda/runtime/launch.h"

namespace sluice::cuda {

// Each operand has its own place, as in a step, so that none finds another's lines in the cache.
class Trial {
 public:
  // The inputs are zeros.
  static absl::StatusOr<Trial> Create(const Preparation& preparation);

  // For comparing and timing: a GPU draws less power on zeros, and so runs faster than it will. Only floats
  // of 32 and 16 bits change.
  absl::Status RandomizeInputs() const;
  // Runs it, and gives up to `most` values from the start and from the end of each output of floats.
  absl::StatusOr<std::vector<Tensor>> EndsOfOutputs(const Launcher& launcher, int64_t most) const;
  KernelArgs args() const { return {inputs_, outputs_, workspace_}; }

 private:
  explicit Trial(const Preparation& preparation) : preparation_(preparation) {}

  Preparation preparation_;
  Owned<char*, cudaFree> memory_;
  std::vector<void*> inputs_;
  std::vector<void*> outputs_;
  void* workspace_ = nullptr;
};

// For two results of EndsOfOutputs. Values may differ by `slack` times the largest that is expected there.
absl::Status CheckAlike(const std::vector<Tensor>& expected, const std::vector<Tensor>& actual, double slack);

}  // namespace sluice::cuda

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
  // Runs both, and compares the start and the end of each output of floats. Values may differ by `slack`
  // times the largest there.
  absl::Status CheckAlike(const Launcher& trusted, const Launcher& other, double slack) const;
  KernelArgs args() const { return {inputs_, outputs_, workspace_}; }

 private:
  explicit Trial(const Preparation& preparation) : preparation_(preparation) {}

  absl::StatusOr<std::vector<Tensor>> EndsOfOutputs(const Launcher& launcher) const;

  Preparation preparation_;
  Owned<char*, cudaFree> memory_;
  std::vector<void*> inputs_;
  std::vector<void*> outputs_;
  void* workspace_ = nullptr;
};

}  // namespace sluice::cuda

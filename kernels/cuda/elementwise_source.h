// Prints an elementwise op as CUDA source.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "core/kernel_spec.h"

namespace sluice::cuda {

inline constexpr const char* kElementwiseName = "elementwise";

// Sizes, strides and constants are arguments, so ops that differ only in those share their source.
struct ElementwiseSource {
  std::string text;
  // The kernel's one parameter. It begins with a word for the address of each input and then each output.
  std::vector<uint64_t> words;
  int lanes = 1;  // The elements that a thread computes.
};

ElementwiseSource PrintElementwise(const KernelSpec& spec);

}  // namespace sluice::cuda

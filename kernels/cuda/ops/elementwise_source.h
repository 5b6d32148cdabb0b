// Prints elementwise ops as CUDA source. Sizes, strides and constants are arguments, so ops that differ only
// in those share their source. A kernel's one parameter is an array of words.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "core/backend/kernel_spec.h"

namespace sluice::cuda {

// Like the names of our other kernels it has "sluice", by which a sanitizer or profiler can pick them out.
inline constexpr const char* kElementwiseName = "sluice_elementwise";

struct ElementwiseSource {
  std::string text;
  std::vector<uint64_t> words;  // They begin with one for the address of each input and then each output.
  int64_t blocks = 0;
};

// Without `wide`, a thread takes one element at a time.
ElementwiseSource PrintElementwise(const KernelSpec& spec, bool wide);

// Where a group's kernel finds its arguments. One launch serves up to `capacity` members.
struct GroupTable {
  static constexpr size_t kWorkspace = 0;
  // Not 0 in a summed group's second launch, which has a block for each member.
  static constexpr size_t kFinishing = 1;
  // Each member's first block. All places after the last member's hold the number of blocks.
  static constexpr size_t kStarts = 2;

  size_t capacity = 0;
  size_t operands = 0;

  // The addresses of the member's inputs and outputs, and then its size.
  size_t RowOf(size_t member) const { return kStarts + capacity + 1 + member * (operands + 1); }
};

struct GroupSource {
  std::string text;
  std::vector<uint64_t> words;  // With an empty table.
  GroupTable table;
};

GroupSource PrintElementwiseGroup(const KernelSpec& spec, bool wide);

}  // namespace sluice::cuda

// The arguments of our kernels that make, move and index elements.
#pragma once

#include <cstdint>

#include "kernels/cuda/device/geometry.h"

namespace sluice::cuda {

// ---- movement.cuh

// Copies between a dense box and its place in a larger tensor.
template <typename Word>
struct CopyBox {
  int64_t count = 0;
  IndexMap offset_in_whole;
  bool into_whole = false;
  const Word* input = nullptr;
  Word* output = nullptr;
};

struct Iota {
  int64_t count = 0;
  int64_t start = 0;
  IndexMap index_on_axis;
  int64_t* output = nullptr;
};

struct Random {
  int64_t count = 0;
  uint64_t key = 0;
  int64_t first_index = 0;
  IndexMap offset_in_whole;
  bool normal = false;
  float* output = nullptr;
};

#define SLUICE_MOVEMENT_KERNELS(X) \
  X(Iota, 1) X(Random, 1) SLUICE_BOTH_WIDTHS(X, CopyBox<uint8_t>) SLUICE_BOTH_WIDTHS(X, CopyBox<uint32_t>)

}  // namespace sluice::cuda

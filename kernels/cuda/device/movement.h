// The arguments of our kernels that make, move and index elements.
#pragma once

#include <cstdint>

#include "kernels/cuda/device/geometry.h"
#include "kernels/indexing_math.h"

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
  const int64_t* step = nullptr;  // Optional.
  float* output = nullptr;
};

// ---- indexing.cuh. `listed` is the number of indices.

template <typename Word>
struct GatherSlices {
  AroundAxis around;  // Of x, with `inner` in words.
  int64_t listed = 0;
  const Word* x = nullptr;
  const int64_t* indices = nullptr;
  Word* y = nullptr;
};

// Each line along the axis is shared by `stripes` threads, a power of two. Each goes through all indices in
// order, and applies those that name its own places, which are `stripes` apart.
template <typename T>
struct ScatterSlices {
  AroundAxis around;  // Of y.
  int64_t listed = 0;
  int64_t stripes = 1;
  Update update = Update::kAssign;
  const int64_t* indices = nullptr;
  const T* updates = nullptr;
  T* y = nullptr;
};

// Each line along the axis is cut into `segments`, a power of two, for as many threads of one block.
template <typename T>
struct RunningSums {
  AroundAxis around;
  int segments = 1;
  bool reverse = false;
  const T* x = nullptr;
  T* y = nullptr;
};

// clang-format off
#define SLUICE_MOVEMENT_KERNELS(X) \
  X(ScatterSlices<float>, 1) \
  X(ScatterSlices<int64_t>, 1) \
  X(RunningSums<float>, 1) \
  X(RunningSums<int64_t>, 1) \
  X(GatherSlices<uint8_t>, 1) \
  X(Iota, 1) \
  X(Random, 1) \
  SLUICE_BOTH_WIDTHS(X, GatherSlices<uint32_t>) \
  SLUICE_BOTH_WIDTHS(X, CopyBox<uint8_t>) \
  SLUICE_BOTH_WIDTHS(X, CopyBox<uint32_t>)
// clang-format on

}  // namespace sluice::cuda

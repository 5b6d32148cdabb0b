// The arguments of our kernels that make, move and index elements.
#pragma once

#include <cstdint>

#include "kernels/cuda/device/geometry.h"
#include "kernels/shared/indexing_math.h"

namespace sluice::cuda {

// ---- movement.cuh

// Copies between a dense box and its place in a larger tensor. Lanes are bytes, whatever the elements.
struct CopyBox {
  int64_t packs = 0;
  IndexMap offset_in_whole;
  bool into_whole = false;
  const void* input = nullptr;
  void* output = nullptr;
};

struct Iota {
  int64_t count = 0;
  int64_t start = 0;
  IndexMap index_on_axis;
  int64_t* output = nullptr;
};

// It counts and indexes packs.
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

// The packs of a tensor [outer,listed,inner] that has a slice for each index.
struct ListedSlices {
  int64_t packs = 0;
  Divisor listed;
  Divisor inner;
};

// Lanes are bytes.
struct GatherSlices {
  ListedSlices slices;
  HeldPlaces held;
  const void* x = nullptr;
  const int64_t* indices = nullptr;
  void* y = nullptr;
};

// An index as a scatter sorts it: by the place that it names, or -1, and then by its turn in the list.
struct Mention {
  int64_t place = 0;
  int64_t turn = 0;
};

// One pass of a merge sort, with a thread for each index: every kFanIn sorted runs become one.
struct MergeMentions {
  static constexpr int64_t kFanIn = 16;

  HeldPlaces held;
  int64_t listed = 0;
  int64_t run = 1;
  const int64_t* indices = nullptr;
  const Mention* runs = nullptr;  // Null in the first pass, which reads the indices.
  Mention* merged = nullptr;
};

// There are threads for each mention. Those of a place's first mention apply all of its updates, in turn.
template <typename T>
struct ScatterSlices {
  ListedSlices slices;
  int64_t places = 0;  // In y.
  Update update = Update::kAssign;
  const Mention* sorted = nullptr;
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

// Between channels-last images of 16-bit floats and their blocks of pixels, each of which is one pixel with
// more channels. What lies outside an image, and the channels beyond a block's, are zeros. A thread takes one
// element of the blocks.
struct SpaceToDepth {
  bool back = false;
  int64_t count = 0;
  ImageSizes blocks;
  Divisor channels;
  Divisor block_width;
  int64_t block_height = 0;
  int64_t height = 0;
  int64_t width = 0;
  int64_t top = 0;  // The padding before the first block.
  int64_t left = 0;
  uint16_t* images = nullptr;
  uint16_t* depths = nullptr;
};

// clang-format off
#define SLUICE_BYTE_WIDTHS(X, Arguments) X(Arguments, 1) X(Arguments, 2) X(Arguments, 4) X(Arguments, kWideBytes)
#define SLUICE_MOVEMENT_KERNELS(X) \
  X(MergeMentions, 1) \
  SLUICE_BOTH_WIDTHS(X, ScatterSlices<float>) \
  X(ScatterSlices<int64_t>, 1) \
  X(RunningSums<float>, 1) \
  X(RunningSums<int64_t>, 1) \
  X(Iota, 1) \
  X(SpaceToDepth, 1) \
  SLUICE_BOTH_WIDTHS(X, Random) \
  SLUICE_BYTE_WIDTHS(X, GatherSlices) \
  SLUICE_BYTE_WIDTHS(X, CopyBox)
// clang-format on

}  // namespace sluice::cuda

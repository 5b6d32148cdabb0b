// The inner loops of grid_sample.
//
// They work on staged images: f32, with a block of 1, 4 or 16 channels side by side for each pixel, so that a
// tap is one load whatever the tensor's type and layout.
#pragma once

#include <cstdint>

#include "kernels/grid_sample.h"

namespace sluice::cpu {

inline constexpr int kChunkPoints = 128;
inline constexpr int kMaxTaps = kMaxAxisTaps * kMaxAxisTaps;
inline constexpr int kMaxBlockWidth = 16;
// These follow a staged image, and stand for all that is outside it: zeros to read, or a place to add to.
// With only one, each addition would wait for the last.
inline constexpr int kSparePixels = 16;

// Some points of a grid. The loops work on whole vectors, so what lies past `count` must be harmless.
struct alignas(64) PointChunk {
  template <typename T>
  using Row = T[kChunkPoints];

  Row<float> coordinate[kMaxGridRank];
  Row<float> gradient[kMaxGridRank];
  Row<int32_t> axis_offset[kMaxGridRank][kMaxAxisTaps];
  Row<float> axis_weight[kMaxGridRank][kMaxAxisTaps];
  Row<float> axis_slope[kMaxGridRank][kMaxAxisTaps];
  Row<int32_t> pixel[kMaxTaps];
  Row<float> weight[kMaxTaps];
  int taps;
  int count;
};

// `values` has a block of channels for each point.
struct BlockLoops {
  void (*blend)(const PointChunk& chunk, const float* image, float* values);
  // Its transpose, which adds to the image.
  void (*scatter)(const PointChunk& chunk, const float* values, float* image);
  // Adds to the chunk's gradient, given that of the values.
  void (*differentiate)(const GridGeometry& geometry, const float* image, const float* values,
                        PointChunk& chunk);
};

struct SamplingLoops {
  // From a chunk's coordinates to its taps.
  void (*locate)(const GridGeometry& geometry, PointChunk& chunk);
  BlockLoops one, four, sixteen;
};

}  // namespace sluice::cpu

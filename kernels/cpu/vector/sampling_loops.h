// The inner loops of grid_sample.
//
// They work on staged images: f32, with a block of 1, 4 or 16 channels side by side for each pixel, so that a
// tap is one load whatever the tensor's type and layout.
#pragma once

#include <cstdint>

#include "kernels/shared/grid_sample.h"

namespace sluice::cpu {

inline constexpr int kChunkPoints = 128;
inline constexpr int kMaxTaps = kMaxAxisTaps * kMaxAxisTaps;
inline constexpr int kMaxBlockWidth = 16;
// These follow a staged image, and stand for all that is outside it: zeros to read, or a place to add to.
// With only one, each addition would wait for the last.
inline constexpr int kSparePixels = 16;

// Some points of a grid.
struct alignas(64) PointChunk {
  template <typename T>
  using Row = T[kChunkPoints];

  Row<float> coordinate[kMaxGridRank];
  Row<float> gradient[kMaxGridRank];
  Row<float> axis_weight[kMaxGridRank][kMaxAxisTaps];
  Row<float> axis_slope[kMaxGridRank][kMaxAxisTaps];
  Row<uint32_t> pixel[kMaxTaps];
  Row<float> weight[kMaxTaps];
  Row<float> dot[kMaxTaps];  // The sum over the channels of the tap's pixel times the point's dy.
  int taps;
  int count;
};

// The loops take this many points, so that they need no tails. Those past the count must be harmless.
SLUICE_PORTABLE int PaddedCount(const PointChunk& chunk) { return (chunk.count + 15) & -16; }

struct PointLoops {
  // From the coordinates to the taps.
  void (*locate)(const GridGeometry& geometry, PointChunk& chunk);
  // From the dots to the coordinates' gradient.
  void (*differentiate)(PointChunk& chunk);
};

// `values` has a block of channels for each point.
struct ChannelLoops {
  void (*blend)(const PointChunk& chunk, const float* image, float* values);
  // Its transpose, which adds to the image.
  void (*scatter)(const PointChunk& chunk, const float* values, float* image);
  // Finds the dots.
  void (*correlate)(const float* image, const float* values, PointChunk& chunk);
};

struct SamplingLoops {
  PointLoops (*for_points)(const GridGeometry& geometry);
  ChannelLoops one, four, sixteen;
};

}  // namespace sluice::cpu

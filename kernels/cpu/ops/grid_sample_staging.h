// Moves data between tensors and the staged form of vector/sampling_loops.h.
#pragma once

#include <cstdint>

#include "core/backend/mesh.h"
#include "kernels/cpu/vector/sampling_loops.h"

namespace sluice::cpu {

// Some channels of one sample. Staged, each pixel has `width` floats, of which those past the channels are 0.
struct ChannelBlock {
  Planes planes;
  int64_t sample = 0;
  Range channels;
  int width = 1;  // A multiple of 4, or 1 for an image of one channel.
};

// `staged` begins at the first of `pixels`.
void Stage(const ChannelBlock& block, const void* tensor, Range pixels, float* staged);
void Unstage(const ChannelBlock& block, const float* staged, Range pixels, void* tensor);
// Stages a list of pixels. Those from `end` on are zeros.
void StageListed(const ChannelBlock& block, const void* tensor, const uint32_t* pixels, int count,
                 int64_t end, float* staged);

// For the chunk's points, which begin at `first`.
void StageCoordinates(const GridGeometry& geometry, int64_t sample, const void* grid, int64_t first,
                      PointChunk& chunk);
void UnstageGridGradient(const GridGeometry& geometry, int64_t sample, const PointChunk& chunk, int64_t first,
                         void* grid);

}  // namespace sluice::cpu

// Moves a block of channels between a tensor and the staged form of vector/sampling_loops.h.
#pragma once

#include <cstdint>

#include "core/mesh.h"
#include "kernels/grid_sample.h"

namespace sluice::cpu {

// Some channels of one sample. Staged, each pixel has `width` floats, of which those past the channels are 0.
struct ChannelBlock {
  Planes planes;
  int64_t sample = 0;
  Range channels;
  int width = 1;  // 1 or a multiple of 4.
};

// `staged` begins at the first of `pixels`.
void Stage(const ChannelBlock& block, const void* tensor, Range pixels, float* staged);
void Unstage(const ChannelBlock& block, const float* staged, Range pixels, void* tensor);
// Stages a list of pixels. Those from `end` on are zeros.
void StageListed(const ChannelBlock& block, const void* tensor, const int32_t* pixels, int count, int64_t end,
                 float* staged);

}  // namespace sluice::cpu

// Chooses launch grids. The Target sizes workspaces from the same grids that the kernels then use.
//
// They depend on shapes alone, so sums are added in one order on every GPU.
#pragma once

#include <cstdint>
#include <vector>

#include "core/kernel_spec.h"
#include "kernels/cuda/device/geometry.h"

namespace sluice::cuda {

// For a reduce op: a column for each output and a row for each of its terms.
Tiling TileReduction(const KernelSpec& spec);

// For adding up the chunks' partial results, in one chunk.
Tiling TilePartials(int64_t chunks, int64_t columns);

Teams TeamForEachRow(int64_t rows, int64_t width);
// Fewer, since each keeps sums of its own.
Teams TeamsForNormGradient(const KernelSpec& spec);

// One of a batch-norm op's groups, as rows of the channels-last matrix.
struct SampleGroup {
  int64_t index = 0;
  int64_t first_row = 0;
  int64_t rows = 0;
  int64_t channels = 0;
  double samples = 0;  // On all ranks.
  double values = 0;   // For each channel, on all ranks.
};
std::vector<SampleGroup> GroupsOf(const KernelSpec& spec);

// In both, a column is LanesFor(channels) channels.
Tiling TileChannelSums(const SampleGroup& group);
Tiling TileChannelMap(const SampleGroup& group);

}  // namespace sluice::cuda

// Chooses launch grids. The Target sizes workspaces from the same grids that the kernels then use.
//
// They depend on shapes alone, so sums are added in one order on every GPU.
#pragma once

#include <cstdint>
#include <vector>

#include "core/backend/kernel_spec.h"
#include "kernels/cuda/device/geometry.h"

namespace sluice::cuda {

// The elements of `dtype` in a wide pack.
int WideLanesOf(DType dtype);

// For a reduce op: a column for each output and a row for each of its terms. Packs lie along the innermost.
Tiling TileReduction(const KernelSpec& spec, int lanes);

// For adding up a few rows of partial results, in one chunk.
Tiling TilePartials(int64_t rows, int64_t columns);

// The bytes of Meeting::partials, for `column_bytes` of results for each column.
int64_t PartialsBytes(const Tiling& tiling, int64_t column_bytes);

Teams TeamForEachRow(int64_t rows, int64_t packs);
// Fewer, since each block keeps sums of its own.
Teams TeamsForNormGradient(const KernelSpec& spec, int lanes);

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

Tiling TileChannelSums(const SampleGroup& group, int lanes);
Tiling TileChannelMap(const SampleGroup& group, int lanes);

// A block of an elementwise group takes this many elements of one member.
inline constexpr int64_t kGroupBlockElements = 4096;
// The elements of each member.
std::vector<int64_t> MemberSizes(const KernelSpec& group);

}  // namespace sluice::cuda

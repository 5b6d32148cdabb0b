#include "kernels/cuda/tiling.h"

#include <algorithm>
#include <bit>

#include "core/ops/ops.h"
#include "kernels/shared/iteration.h"

namespace sluice::cuda {
namespace {

// Sixteen for each of an H100's multiprocessors: short enough that the last to end leave little idle.
constexpr int64_t kMappingBlocks = int64_t{16} * 132;
// As many loads as a thread keeps in flight.
constexpr int64_t kRowsPerThread = 4;

int ThreadsFor(int64_t items, int most) {
  return static_cast<int>(std::bit_ceil(static_cast<uint64_t>(std::clamp<int64_t>(items, 1, most))));
}

// There are several chunks only where that makes no more than `most_blocks`.
Tiling Tile(int64_t rows, int64_t columns, int across, int64_t most_blocks) {
  const int down = kBlockThreads / across;
  const int64_t tiles = std::max<int64_t>(CeilDiv(columns, across), 1);
  const int64_t most_chunks = std::max<int64_t>(most_blocks / tiles, 1);
  const int64_t chunk_rows = std::max(RoundUp(CeilDiv(rows, most_chunks), down), down * kRowsPerThread);
  return {.rows = rows,
          .columns = columns,
          .tiles = tiles,
          .chunks = std::max<int64_t>(CeilDiv(rows, chunk_rows), 1),
          .chunk_rows = chunk_rows,
          .across = across,
          .down = down};
}

// A block takes `side_by_side` columns, and more if there are too few rows for its other threads.
int ColumnsOfBlock(int64_t rows, int64_t columns, int side_by_side) {
  return kBlockThreads /
         ThreadsFor(CeilDiv(rows, kRowsPerThread), kBlockThreads / ThreadsFor(columns, side_by_side));
}

Tiling TileChannels(const SampleGroup& group, int lanes, int64_t most_blocks) {
  const int64_t columns = group.channels / lanes;
  return Tile(group.rows, columns, ThreadsFor(columns, LineColumns(lanes)), most_blocks);
}

}  // namespace

int WideLanesOf(DType dtype) { return kWideBytes / static_cast<int>(SizeOf(dtype)); }

Tiling TileReduction(const KernelSpec& spec, int lanes) {
  const TensorType& input = spec.inputs[0];
  int64_t columns = spec.outputs[0].size();
  int64_t rows = columns == 0 ? 0 : input.size() / columns;
  const bool innermost_reduced = BroadcastLoops(input, {spec.outputs[0]}).strides[0].back() == 0;
  (innermost_reduced ? rows : columns) /= lanes;
  const int across = ColumnsOfBlock(rows, columns, innermost_reduced ? 1 : LineColumns(lanes));
  Tiling tiling = Tile(rows, columns, across, kSummingBlocks);
  tiling.column_major = innermost_reduced;
  return tiling;
}

Tiling TilePartials(int64_t rows, int64_t columns) {
  // There is little to read, so narrow tiles, which put more threads to work, beat full cache lines.
  return Tile(rows, columns, ColumnsOfBlock(rows, columns, 8), 1);
}

int64_t PartialsBytes(const Tiling& tiling, int64_t column_bytes) {
  return tiling.chunks > 1 ? tiling.blocks() * tiling.across * column_bytes : 0;
}

Teams TeamForEachRow(int64_t rows, int64_t packs) {
  const int threads = ThreadsFor(CeilDiv(packs, Teams::kPacks), kBlockThreads);
  return {.rows = rows, .count = RoundUp(rows, kBlockThreads / threads), .threads = threads};
}

Teams TeamsForNormGradient(const KernelSpec& spec, int lanes) {
  const Shape& shape = spec.inputs[0].shape;
  Teams teams = TeamForEachRow(ElementCount({shape.begin(), shape.end() - 1}), shape.back() / lanes);
  teams.count = std::clamp<int64_t>(teams.blocks(), 1, kSummingBlocks) * kBlockThreads / teams.threads;
  return teams;
}

std::vector<SampleGroup> GroupsOf(const KernelSpec& spec) {
  const Shape& shape = spec.inputs[0].shape;
  const int64_t positions = ElementCount(Shape(shape.begin() + 2, shape.end()));
  const std::vector<int64_t>& counts = spec.attrs.As<ops::BatchNormAttrs>().counts;
  std::vector<SampleGroup> groups;
  int64_t first_row = 0;
  for (const int64_t local_samples : spec.attrs.As<ops::BatchNormAttrs>().rows) {
    const int64_t samples = counts[groups.size()];
    groups.push_back({.index = std::ssize(groups),
                      .first_row = first_row,
                      .rows = local_samples * positions,
                      .channels = shape[1],
                      .samples = static_cast<double>(samples),
                      .values = static_cast<double>(samples * positions)});
    first_row += groups.back().rows;
  }
  return groups;
}

Tiling TileChannelSums(const SampleGroup& group, int lanes) {
  return TileChannels(group, lanes, kSummingBlocks);
}
Tiling TileChannelMap(const SampleGroup& group, int lanes) {
  return TileChannels(group, lanes, kMappingBlocks);
}

std::vector<int64_t> MemberSizes(const KernelSpec& group) {
  std::vector<int64_t> sizes(group.attrs.As<ops::GroupAttrs>().members, 1);
  const size_t each = group.inputs.size() / sizes.size();
  for (size_t i = 0; i < group.inputs.size(); ++i) {
    if (group.inputs[i].size() != 1) sizes[i / each] = group.inputs[i].size();
  }
  return sizes;
}

}  // namespace sluice::cuda

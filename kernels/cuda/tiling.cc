#include "kernels/cuda/tiling.h"

#include <algorithm>
#include <bit>

#include "kernels/iteration.h"

namespace sluice::cuda {
namespace {

// Four for each of an H100's multiprocessors: enough loads in flight, and few partial results.
constexpr int64_t kSummingBlocks = int64_t{4} * 132;
// A kernel that writes as it reads has fewer loads in flight in each thread.
constexpr int64_t kMappingBlocks = 4 * kSummingBlocks;
// Below this, a thread's set-up costs more than its rows.
constexpr int64_t kRowsPerThread = 4;

int ThreadsFor(int64_t items, int most) {
  return static_cast<int>(std::bit_ceil(static_cast<uint64_t>(std::clamp<int64_t>(items, 1, most))));
}

// `side_by_side` is the most columns that a block takes while it has rows for its other threads.
Tiling Tile(int64_t rows, int64_t columns, int side_by_side, int64_t wanted_blocks) {
  const int down =
      ThreadsFor(CeilDiv(rows, kRowsPerThread), kBlockThreads / ThreadsFor(columns, side_by_side));
  const int across = kBlockThreads / down;
  const int64_t tiles = std::max<int64_t>(CeilDiv(columns, across), 1);
  const int64_t chunk_rows =
      std::max(RoundUp(CeilDiv(rows, CeilDiv(wanted_blocks, tiles)), down), down * kRowsPerThread);
  return {.rows = rows,
          .columns = columns,
          .tiles = tiles,
          .chunks = std::max<int64_t>(CeilDiv(rows, chunk_rows), 1),
          .chunk_rows = chunk_rows,
          .across = across,
          .down = down};
}

Tiling TileChannels(const SampleGroup& group, int64_t wanted_blocks) {
  return Tile(group.rows, group.channels / LanesFor(group.channels), kWarpThreads, wanted_blocks);
}

}  // namespace

Tiling TileReduction(const KernelSpec& spec) {
  const TensorType& input = spec.inputs[0];
  const int64_t outputs = spec.outputs[0].size();
  const int64_t terms = outputs == 0 ? 0 : input.size() / outputs;
  const bool innermost_reduced = BroadcastLoops(input, {spec.outputs[0]}).strides[0].back() == 0;
  Tiling tiling = Tile(terms, outputs, innermost_reduced ? 1 : kWarpThreads, kSummingBlocks);
  tiling.column_major = innermost_reduced;
  return tiling;
}

Tiling TilePartials(int64_t chunks, int64_t columns) {
  // There is little to read, so narrow tiles, which put more threads to work, beat full cache lines.
  return Tile(chunks, columns, 8, 1);
}

Teams TeamForEachRow(int64_t rows, int64_t width) {
  const int threads = ThreadsFor(CeilDiv(width, kWideLanes), kBlockThreads);
  return {.rows = rows, .count = RoundUp(rows, kBlockThreads / threads), .threads = threads};
}

Teams TeamsForNormGradient(const KernelSpec& spec) {
  const Shape& shape = spec.inputs[0].shape;
  Teams teams = TeamForEachRow(ElementCount({shape.begin(), shape.end() - 1}), shape.back());
  const int64_t blocks = std::clamp<int64_t>(teams.blocks() / kRowsPerThread, 1, kSummingBlocks);
  teams.count = blocks * kBlockThreads / teams.threads;
  return teams;
}

std::vector<SampleGroup> GroupsOf(const KernelSpec& spec) {
  const Shape& shape = spec.inputs[0].shape;
  const int64_t positions = ElementCount(Shape(shape.begin() + 2, shape.end()));
  const std::vector<int64_t>& counts = spec.attrs.Ints("counts");
  std::vector<SampleGroup> groups;
  int64_t first_row = 0;
  for (const int64_t local_samples : spec.attrs.Ints("rows")) {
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

Tiling TileChannelSums(const SampleGroup& group) { return TileChannels(group, kSummingBlocks); }
Tiling TileChannelMap(const SampleGroup& group) { return TileChannels(group, kMappingBlocks); }

}  // namespace sluice::cuda

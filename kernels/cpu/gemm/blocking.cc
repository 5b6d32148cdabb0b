#include "kernels/cpu/gemm/blocking.h"

#include <array>
#include <bit>
#include <span>
#include <utility>

#include "kernels/cpu/vector/element_loops.h"

namespace sluice::cpu {

int64_t EvenBlock(int64_t total, int64_t most, int64_t unit) {
  const int64_t units = std::max<int64_t>(CeilDiv(total, unit), 1);
  return CeilDiv(units, CeilDiv(units, CeilDiv(std::max<int64_t>(most, 1), unit))) * unit;
}

Grid::Cell Grid::CellOf(int part) const {
  const int layer = part / (row_parts * column_parts);
  return {AlignedShare(rows, row_unit, row_parts, part / column_parts % row_parts),
          AlignedShare(columns, column_unit, column_parts, part % column_parts),
          ShareOf(depth, layers, layer), layer};
}

Grid ChooseGrid(const Grid& whole, int threads, bool may_layer,
                absl::FunctionRef<double(const Grid&, const Grid::Cell&)> cycles) {
  constexpr double kWakeCycles = 5000;
  Grid best = whole;
  double least = cycles(whole, whole.CellOf(0));
  Grid grid = whole;
  for (grid.layers = 1; grid.layers <= (may_layer ? std::min<int64_t>(threads, whole.depth) : 1);
       ++grid.layers) {
    const int most =
        static_cast<int>(std::min<int64_t>(threads / grid.layers, CeilDiv(whole.columns, whole.column_unit)));
    for (grid.column_parts = 1; grid.column_parts <= most; ++grid.column_parts) {
      grid.row_parts = static_cast<int>(
          std::min<int64_t>(threads / grid.layers / grid.column_parts, CeilDiv(whole.rows, whole.row_unit)));
      const double cost = cycles(grid, grid.CellOf(0)) + kWakeCycles;
      if (cost < least) {
        least = cost;
        best = grid;
      }
    }
  }
  return best;
}

double MultiplyCycles(const Grid::Cell& cell, const VectorCode& code) {
  return static_cast<double>(cell.rows.size * cell.depth.size * CeilDiv(cell.columns.size, code.lanes)) / 2;
}

void MultiplyRows(const VectorCode& code, const LeftOperand& a, const Panels& b, const Destination& c,
                  Lookahead* next) {
  std::array<const float*, kTileRows> from{};
  std::array<float*, kTileRows> to{};
  TileProduct product{.a = from.data(),
                      .a_step = a.depth_stride,
                      .depth = a.depth,
                      .b = b,
                      .c = to.data(),
                      .accumulate = c.accumulate,
                      .epilogue = {.bias = c.bias},
                      .ahead = next,
                      .pairs = a.pairs};
  ForEachTile({0, a.rows}, [&](Range tile) {
    for (int64_t i = 0; i < tile.size; ++i) {
      from[i] = a.data + (tile.begin + i) * a.row_stride;
      to[i] = c.data + (tile.begin + i) * c.row_stride;
    }
    product.rows = static_cast<int>(tile.size);
    code.gemm->multiply(product);
  });
}

void FetchAhead(Lookahead& ahead, const float* data, int64_t floats, int64_t runs, int64_t stride) {
  if (floats <= 0 || runs <= 0 || ahead.count == Lookahead::kMostRegions) return;
  // Gaps of less than a line save nothing.
  if (stride < floats + kLineFloats) floats += stride * (std::exchange(runs, 1) - 1);
  const auto first = reinterpret_cast<uintptr_t>(data);
  const auto run = static_cast<uintptr_t>(RoundUp(floats, kLineFloats)) * sizeof(float);
  const uintptr_t step = runs == 1 ? run : stride * sizeof(float);
  ahead.regions[ahead.count++] = {first, first + run, first + runs * step, run, step};
}

void PaceFor(Lookahead& ahead, const VectorCode& code, int64_t rows, int64_t depth, int64_t columns) {
  uint64_t bytes = 0;
  for (const Lookahead::Region& region : std::span(ahead.regions, ahead.count))
    bytes += (region.stop - region.next) / region.stride * region.run;
  const int64_t steps = CeilDiv(rows, kTileRows) * depth * CeilDiv(columns, code.gemm->panel_width);
  // As a power of two, it divides most runs.
  ahead.pace = static_cast<int>(std::bit_ceil(std::min<uint64_t>((bytes + steps) / (steps + 1), kCacheLine)));
}

void AddLayers(const Context& context, const float* layers, int64_t stride, int count, int64_t size,
               float* result) {
  if (count == 0) return;
  const ElementLoop add = context.code->elements->apply(ScalarOp::kAdd, true);
  const int parts = context.PartsFor(size * count);
  context.Parallel(parts, [&](int part) {
    ForEachBlock(AlignedShare(size, kLineFloats, parts, part), 2048, [&](Range block) {
      float* sums = result + block.begin;
      for (int i = 0; i < count; ++i) add(sums, sums, layers + i * stride + block.begin, sums, block.size);
    });
  });
}

}  // namespace sluice::cpu

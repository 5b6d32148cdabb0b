#include "kernels/cpu/blocking.h"

#include <array>

#include "kernels/cpu/vector/element_loops.h"

namespace sluice::cpu {

int64_t EvenBlock(int64_t total, int64_t most, int64_t unit) {
  const int64_t units = std::max<int64_t>(CeilDiv(total, unit), 1);
  return CeilDiv(units, CeilDiv(units, CeilDiv(std::max<int64_t>(most, 1), unit))) * unit;
}

Range AlignedShare(int64_t total, int64_t unit, int64_t parts, int64_t index) {
  const Range units = ShareOf(CeilDiv(total, unit), parts, index);
  const int64_t begin = std::min(units.begin * unit, total);
  return {begin, std::min(units.size * unit, total - begin)};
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
                  const Lookahead& next) {
  std::array<const float*, kTileRows> from{};
  std::array<float*, kTileRows> to{};
  TileProduct product{.a = from.data(),
                      .a_step = a.depth_stride,
                      .depth = a.depth,
                      .b = b,
                      .c = to.data(),
                      .accumulate = c.accumulate,
                      .epilogue = {.bias = c.bias}};
  ForEachTile({0, a.rows}, [&](Range tile) {
    for (int64_t i = 0; i < tile.size; ++i) {
      from[i] = a.data + (tile.begin + i) * a.row_stride;
      to[i] = c.data + (tile.begin + i) * c.row_stride;
    }
    product.rows = static_cast<int>(tile.size);
    product.ahead = ShareOfLookahead(next, tile, a.rows);
    code.gemm->multiply(product);
  });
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

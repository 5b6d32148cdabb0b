// How matrix products are cut up for caches and threads.
#pragma once

#include <cstdint>

#include "absl/functional/function_ref.h"
#include "kernels/cpu/runtime/kernel.h"

namespace sluice::cpu {

// The floats of a packed operand that stay in the smallest second-level caches beside what streams past.
inline constexpr int64_t kPackedFloats = 64 * 1024;

// The size of the fewest equal blocks of whole `unit`s, none of which has more units than `most` needs.
int64_t EvenBlock(int64_t total, int64_t most, int64_t unit = 1);

// Like ForEachBlock with kTileRows, but spreads a shortfall over the last tiles, since a tile of few rows
// takes nearly as long as a full one.
template <typename Visit>
void ForEachTile(Range range, Visit visit) {
  const int64_t end = range.begin + range.size;
  for (int64_t begin = range.begin; begin < end;) {
    const int64_t left = end - begin;
    const int64_t size = left >= 4 * kTileRows ? kTileRows : CeilDiv(left, CeilDiv(left, kTileRows));
    visit(Range{begin, size});
    begin += size;
  }
}

// A stride of at least `floats` at which consecutive rows fall into different cache sets.
inline int64_t SkewedStride(int64_t floats) { return RoundUp(floats, kLineFloats) | kLineFloats; }

// A division of the product of [rows, depth] and [depth, columns] among threads.
struct Grid {
  struct Cell {
    Range rows;
    Range columns;
    Range depth;
    int layer = 0;  // Cells of different layers add to the same results.
  };

  int64_t rows = 0;
  int64_t columns = 0;
  int64_t depth = 0;
  int64_t column_unit = 1;
  int64_t row_unit = 1;
  int row_parts = 1;
  int column_parts = 1;
  int layers = 1;

  int parts() const { return row_parts * column_parts * layers; }
  // None is larger than the first.
  Cell CellOf(int part) const;
};

// `whole` with the parts for which `cycles` is least. It is given the grid and its largest cell.
Grid ChooseGrid(const Grid& whole, int threads, bool may_layer,
                absl::FunctionRef<double(const Grid&, const Grid::Cell&)> cycles);

// The cycles that a cell's multiplications take at the peak rate.
double MultiplyCycles(const Grid::Cell& cell, const VectorCode& code);

struct LeftOperand {
  const float* data = nullptr;
  int64_t rows = 0;
  int64_t depth = 0;
  int64_t row_stride = 0;
  int64_t depth_stride = 0;
  bool pairs = false;  // As in TileProduct.
};
struct Destination {
  float* data = nullptr;
  int64_t row_stride = 0;
  bool accumulate = false;
  const float* bias = nullptr;
};
// C (+)= A B, on the calling thread. `next` is what later products will read.
void MultiplyRows(const VectorCode& code, const LeftOperand& a, const Panels& b, const Destination& c,
                  Lookahead* next = nullptr);

// Adds `runs` of `floats` each, `stride` apart.
void FetchAhead(Lookahead& ahead, const float* data, int64_t floats, int64_t runs = 1, int64_t stride = 0);
// Sets the pace at which all of it arrives during these products.
void PaceFor(Lookahead& ahead, const VectorCode& code, int64_t rows, int64_t depth, int64_t columns);

// Adds to `result` each of `count` arrays of `size` that lie `stride` apart.
void AddLayers(const Context& context, const float* layers, int64_t stride, int count, int64_t size,
               float* result);

}  // namespace sluice::cpu

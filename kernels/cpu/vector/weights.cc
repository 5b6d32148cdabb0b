// The loops that read a product's weights in the type in which they are stored.
//
// With few rows, the time is that of reading the weights. The processor's own prefetcher loses track of
// several short rows at once, so these loops fetch ahead themselves. Each sum is added up in one order,
// whatever tile or thread it falls to.
#include <utility>

#include "kernels/cpu/vector/operands.h"
#include "kernels/cpu/vector/panels.h"

namespace sluice::cpu::SLUICE_ISA {
namespace {

constexpr int64_t kLineBytes = kLineFloats * sizeof(float);
// A tile's sums, and a vector of each operand, fill the registers.
constexpr int kFewTileRows = kLanes == 16 ? 6 : 4;
constexpr int kDotColumns = kLanes == 16 ? 4 : 3;
constexpr int64_t kAheadBytes = 1024;
// The rows of weights that are added to a tile of sums while it is in registers.
constexpr int64_t kBandRows = 8;

// Calls `visit` with each index below kCount, unrolled so that arrays of vectors stay in registers.
template <int kCount, typename Visit>
SLUICE_PORTABLE void Unrolled(Visit visit) {
#pragma GCC unroll 16
  for (int i = 0; i < kCount; ++i) visit(i);
}

// Calls `visit` with the first row of each tile, and the tile's height as a template argument.
template <int kRows = kFewTileRows, typename Visit>
SLUICE_PORTABLE void ForEachRowTile(int64_t row, int64_t rows, Visit visit) {
  for (; row + kRows <= rows; row += kRows) visit.template operator()<kRows>(row);
  if constexpr (kRows > 1) ForEachRowTile<kRows - 1>(row, rows, visit);
}

template <int kBit = kLanes / 2, int... kLane>
SLUICE_PORTABLE float TotalOf(const Vector& x, std::integer_sequence<int, kLane...> lanes) {
  const Vector pairs = x + __builtin_shufflevector(x, x, (kLane ^ kBit)...);
  if constexpr (kBit > 1) return TotalOf<kBit / 2>(pairs, lanes);
  return pairs[0];
}

// A tile of dot products. For each cache line of a row of weights, it fetches `pace` bytes from `ahead` on.
template <typename Element, int kRows, int kColumns>
__attribute__((flatten, noinline)) void DotTile(const FewRowsProduct& product, int64_t row, int64_t column,
                                                const char* ahead, int64_t pace) {
  constexpr int kSteps = kLineBytes / sizeof(Element) / kLanes;
  const int64_t depth = product.depth;
  const int64_t stride = product.w_stride;
  const float* x = product.x + row * depth;
  const Element* w = static_cast<const Element*>(product.w) + column * stride;
  Vector sums[kRows][kColumns] = {};
  const auto add = [&](int64_t k) {
    Vector weights[kColumns];
    Unrolled<kColumns>([&](int j) { weights[j] = Load(w + j * stride + k); });
    Unrolled<kRows>([&](int i) {
      const Vector left = Load(x + i * depth + k);
      Unrolled<kColumns>([&](int j) { AddProduct(sums[i][j], left, weights[j]); });
    });
  };
  int64_t k = 0;
  for (; k + kSteps * kLanes <= depth; k += kSteps * kLanes, ahead += pace) {
    Unrolled<kColumns>([&](int j) { __builtin_prefetch(ahead + j * (pace / kColumns)); });
    Unrolled<kSteps>([&](int step) { add(k + step * kLanes); });
  }
  for (; k + kLanes <= depth; k += kLanes) add(k);
  float* out = product.sums + row * product.sums_stride + column;
  Unrolled<kRows>([&](int i) {
    Unrolled<kColumns>([&](int j) {
      out[i * product.sums_stride + j] = TotalOf(sums[i][j], std::make_integer_sequence<int, kLanes>{});
    });
  });
  for (; k < depth; ++k) {
    for (int i = 0; i < kRows * kColumns; ++i)
      out[i / kColumns * product.sums_stride + i % kColumns] +=
          x[i / kColumns * depth + k] * Widen(w[i % kColumns * stride + k]);
  }
}

template <typename Element, int kColumns = kDotColumns>
void DotColumns(const FewRowsProduct& product, int64_t column) {
  const int64_t row_bytes = product.w_stride * int64_t{sizeof(Element)};
  const int64_t tiles = (product.rows + kFewTileRows - 1) / kFewTileRows;
  for (; column + kColumns <= product.columns; column += kColumns) {
    // The tiles of these columns share the fetching of later ones, so that memory is never idle.
    const char* ahead = static_cast<const char*>(product.w) + (column + kColumns) * row_bytes + kAheadBytes;
    ForEachRowTile(0, product.rows, [&]<int kRows>(int64_t row) {
      DotTile<Element, kRows, kColumns>(product, row, column,
                                        ahead + row / kFewTileRows * kColumns * row_bytes / tiles,
                                        kColumns * kLineBytes / tiles);
    });
  }
  if constexpr (kColumns > 1) DotColumns<Element, 1>(product, column);
}

template <typename Element>
void FewRowsTransposed(const FewRowsProduct& product) {
  DotColumns<Element>(product, 0);
}

// Adds a band of weights' rows, each times its x, to the sums of some rows, and fetches the next band.
template <typename Element, int kRows>
__attribute__((flatten, noinline)) void AddBand(const FewRowsProduct& product, int64_t row, Range band) {
  const int64_t stride = product.w_stride;
  const int64_t depth = product.depth;
  const float* x = product.x + row * depth + band.begin;
  const auto add = [&]<int kVectors>(int64_t column) {
    const Element* w = static_cast<const Element*>(product.w) + band.begin * stride + column;
    const auto place = [&](int i, int j) {
      return product.sums + (row + i) * product.sums_stride + column + j * kLanes;
    };
    Vector sums[kRows][kVectors];
    Unrolled<kRows>([&](int i) {
      Unrolled<kVectors>([&](int j) { sums[i][j] = band.begin == 0 ? Vector{} : Load(place(i, j)); });
    });
    for (int64_t k = 0; k < band.size; ++k, w += stride) {
      Vector weights[kVectors];
      Unrolled<kVectors>([&](int j) {
        if (j * kLanes * sizeof(Element) % kLineBytes == 0)
          __builtin_prefetch(w + kBandRows * stride + j * kLanes);
        weights[j] = kVectors > 1 ? Load(w + j * kLanes) : LoadFirst(w, product.columns - column);
      });
      Unrolled<kRows>([&](int i) {
        Unrolled<kVectors>([&](int j) { AddProduct(sums[i][j], x[i * depth + k] - Vector{}, weights[j]); });
      });
    }
    Unrolled<kRows>([&](int i) { Unrolled<kVectors>([&](int j) { Store(sums[i][j], place(i, j)); }); });
  };
  constexpr int kWide = kRows <= 2 ? 4 : kDotColumns;
  int64_t column = 0;
  for (; column + kWide * kLanes <= product.columns; column += kWide * kLanes)
    add.template operator()<kWide>(column);
  for (; column < product.columns; column += kLanes) add.template operator()<1>(column);
}

template <typename Element>
void FewRows(const FewRowsProduct& product) {
  for (int64_t k = 0; k < product.depth; k += kBandRows) {
    ForEachRowTile(0, product.rows, [&]<int kRows>(int64_t row) {
      AddBand<Element, kRows>(product, row, {k, Min(kBandRows, product.depth - k)});
    });
  }
}

template <typename Element>
constexpr WeightLoops kWeightLoops{PackFrom<Element>, PackTransposedFrom<Element>, FewRows<Element>,
                                   FewRowsTransposed<Element>};

}  // namespace

const WeightLoops* WeightLoopsFor(DType dtype) {
  if (dtype == DType::kF32) return &kWeightLoops<float>;
  return dtype == DType::kBF16 ? &kWeightLoops<BFloat> : &kWeightLoops<Half>;
}

}  // namespace sluice::cpu::SLUICE_ISA

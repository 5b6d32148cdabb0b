// Copies and reductions over blocks of a strided operand.
#include "kernels/cpu/vector/element_loops.h"
#include "kernels/cpu/vector/simd.h"
#include "kernels/cpu/vector/transpose.h"
#include "kernels/shared/indexing_math.h"

namespace sluice::cpu::SLUICE_ISA {
namespace {

// ---- Copies

template <typename T>
void CopyRows(const Block& block, const T* from, int64_t from_pitch, int64_t from_step, T* to,
              int64_t to_pitch, int64_t to_step) {
  const int64_t columns = block.columns;
  for (int64_t rows = block.rows; rows > 0; --rows, from += from_pitch, to += to_pitch) {
    if (from_step == 1 && to_step == 1) {
      memcpy(to, from, columns * sizeof(T));
    } else if (from_step == 0 && to_step == 1) {
      const T value = *from;
#pragma omp simd
      for (int64_t i = 0; i < columns; ++i) to[i] = value;
    } else {
      for (int64_t i = 0; i < columns; ++i) to[i * to_step] = from[i * from_step];
    }
  }
}

// Calls `run` with an integer of that many bytes.
template <typename Run>
void WithWidth(int64_t width, Run run) {
  if (width == 1) return run(uint8_t{});
  if (width == 2) return run(uint16_t{});
  return width == 4 ? run(uint32_t{}) : run(uint64_t{});
}

// For a block of at least one square whose rows are neighbours. The last squares overlap those before them.
void GatherTransposed(const Block& block, const float* strided, float* dense) {
  const auto [rows, columns, row_stride, column_stride] = block;
  // A band takes whole cache lines from each column.
  for (int64_t band = 0; band < rows; band += kLineFloats) {
    for (int64_t next_column = 0; next_column < columns; next_column += kLanes) {
      const int64_t column = Min(next_column, columns - kLanes);
      for (int64_t next_row = band; next_row < Min(band + kLineFloats, rows); next_row += kLanes) {
        const int64_t row = Min(next_row, rows - kLanes);
        Vector square[kLanes];
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) square[i] = Load(strided + (column + i) * column_stride + row);
        Transpose(square);
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) Store(square[i], dense + (row + i) * columns + column);
      }
    }
  }
}

void GatherBlock(const Block& block, int64_t width, const void* strided, void* dense) {
  if (width == sizeof(float) && block.row_stride == 1 && block.column_stride > 1 &&
      Min(block.rows, block.columns) >= kLanes)
    return GatherTransposed(block, static_cast<const float*>(strided), static_cast<float*>(dense));
  WithWidth(width, [&]<typename T>(T) {
    CopyRows(block, static_cast<const T*>(strided), block.row_stride, block.column_stride,
             static_cast<T*>(dense), block.columns, 1);
  });
}

void ScatterBlock(const Block& block, int64_t width, const void* dense, void* strided) {
  WithWidth(width, [&]<typename T>(T) {
    CopyRows(block, static_cast<const T*>(dense), block.columns, 1, static_cast<T*>(strided),
             block.row_stride, block.column_stride);
  });
}

// ---- Reductions

template <Update kHow, typename T, typename Total>
SLUICE_PORTABLE void Accumulate(const T* x, int64_t count, Total* totals) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) totals[i] = Updated(kHow, totals[i], static_cast<Total>(x[i]));
}

template <Update kHow, typename T, typename Total>
Total ReduceAll(const Block& block, const T* x, Total total) {
  // As many for every instruction set, so that all add in one order.
  constexpr int kChains = 16;
  const int64_t whole = block.columns / kChains * kChains;
  for (int64_t row = 0; row < block.rows; ++row, x += block.row_stride) {
    for (int64_t i = whole; i < block.columns; ++i) Accumulate<kHow>(x + i, 1, &total);
    if (whole == 0) continue;
    Total chains[kChains];
    for (int i = 0; i < kChains; ++i) chains[i] = static_cast<Total>(x[i]);
    for (int64_t i = kChains; i < whole; i += kChains) {
#pragma GCC unroll 4
      for (int chain = 0; chain < kChains; chain += kChains / 2)
        Accumulate<kHow>(x + i + chain, kChains / 2, chains + chain);
    }
#pragma GCC unroll 4
    for (int half = kChains / 2; half > 0; half /= 2) Accumulate<kHow>(chains + half, half, chains);
    Accumulate<kHow>(chains, 1, &total);
  }
  return total;
}

template <Update kHow, typename T, typename Total>
void ReduceColumns(const Block& block, const T* x, Total* totals) {
  const int64_t rows = block.rows;
  const int64_t columns = block.columns;
  const int64_t stride = block.row_stride;
  constexpr int kBand = 4;  // A total stays in a register for so many rows.
  int64_t row = 0;
  for (; row + kBand <= rows; row += kBand) {
    const T* band = x + row * stride;
#pragma omp simd
    for (int64_t i = 0; i < columns; ++i) {
      Total total = totals[i];
#pragma GCC unroll 4
      for (int k = 0; k < kBand; ++k) total = Updated(kHow, total, static_cast<Total>(band[k * stride + i]));
      totals[i] = total;
    }
  }
  for (; row < rows; ++row) Accumulate<kHow>(x + row * stride, columns, totals);
}

template <Update kHow, typename T, typename Total>
// NOLINTNEXTLINE(google-readability-casting): it takes the template's arguments for casts.
constexpr ReduceLoops<T, Total> kReduce{ReduceAll<kHow, T, Total>, ReduceColumns<kHow, T, Total>};

}  // namespace

extern constinit const BlockLoops kBlockLoops{.gather = GatherBlock,
                                              .scatter = ScatterBlock,
                                              .sum_floats = kReduce<Update::kAdd, float, double>,
                                              .sum_integers = kReduce<Update::kAdd, int64_t, uint64_t>,
                                              .max_floats = kReduce<Update::kMax, float, float>,
                                              .max_integers = kReduce<Update::kMax, int64_t, int64_t>};

}  // namespace sluice::cpu::SLUICE_ISA

#include "kernels/cpu/vector/epilogue.h"
#include "kernels/cpu/vector/transpose.h"

namespace sluice::cpu::SLUICE_ISA {
namespace {

void Pack(const float* source, int64_t stride, Range rows, const Panels& to) {
  const Panels panels = to;
  const int64_t whole = panels.width / kPanelWidth * kPanelWidth;
  const int64_t last_pitch = PanelPitch(panels, whole);
  for (int64_t row = rows.begin; row < rows.begin + rows.size; ++row, source += stride) {
    float* panel = panels.data;
    for (int64_t column = 0; column < whole; column += kPanelWidth, panel += panels.stride) {
      for (int i = 0; i < kPanelWidth; i += kLanes) {
        __builtin_prefetch(source + 4 * stride + column + i);
        Store(Load(source + column + i), panel + row * kPanelWidth + i);
      }
    }
    for (int64_t i = 0; i < last_pitch; i += kLanes) {
      Store(LoadFirst(source + whole + i, panels.width - whole - i), panel + row * last_pitch + i);
    }
  }
}

void PackTransposed(const float* source, int64_t stride, Range rows, const Panels& panels) {
  for (int64_t column = 0; column < panels.width; column += kLanes, source += kLanes * stride) {
    const int64_t lane = column % kPanelWidth;
    const int64_t pitch = PanelPitch(panels, column - lane);
    const int64_t columns = Min(kLanes, panels.width - column);
    float* out = panels.data + column / kPanelWidth * panels.stride + rows.begin * pitch + lane;
    int64_t row = 0;
    for (; columns == kLanes && row + kLanes <= rows.size; row += kLanes) {
      Vector square[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        __builtin_prefetch(source + (kLanes + i) * stride + row);
        square[i] = Load(source + i * stride + row);
      }
      Transpose(square);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) Store(square[i], out + (row + i) * pitch);
    }
    for (; row < rows.size; ++row) {
      for (int i = 0; i < kLanes; ++i) out[row * pitch + i] = i < columns ? source[i * stride + row] : 0;
    }
  }
}

// Runs are often short, and then a call to memcpy costs more than the copy.
SLUICE_PORTABLE void CopyRun(const float* from, int64_t count, float* to) {
  if (count < kLanes) {
#pragma GCC unroll 16
    for (int i = 0; i < kLanes - 1; ++i) {
      if (i == count) return;
      to[i] = from[i];
    }
    return;
  }
  for (int64_t i = 0; i < count - kLanes; i += kLanes) Store(Load(from + i), to + i);
  Store(Load(from + count - kLanes), to + count - kLanes);
}

// Columns [begin, end) of one row of taps, whose first tap is at pixel `left` of `line`.
SLUICE_PORTABLE void GatherTapRow(const PatchAxis& x, int64_t channels, const float* line, int64_t left,
                                  int64_t begin, int64_t end, float* out) {
  if (x.tap_step == 1) {
    const int64_t from = Min(end, Max(begin, -left * channels));
    const int64_t to = Max(from, Min(end, (x.pixels - left) * channels));
    if (to - from < end - begin) memset(out, 0, (end - begin) * sizeof(float));
    CopyRun(line + left * channels + from, to - from, out + from - begin);
    return;
  }
  for (int64_t column = begin; column < end;) {
    const int64_t pixel = left + column / channels * x.tap_step;
    const int64_t count = Min(channels - column % channels, end - column);
    if (pixel >= 0 && pixel < x.pixels) {
      CopyRun(line + pixel * channels + column % channels, count, out + column - begin);
    } else {
      memset(out + column - begin, 0, count * sizeof(float));
    }
    column += count;
  }
}

void Gather(const Patches& patches, const float* images, Range rows, Range columns, float* out,
            int64_t stride) {
  const auto [y, x, channels] = patches;
  const int64_t tap_row = x.taps * channels;
  const int64_t first_tap = columns.begin / tap_row;
  const int64_t last_tap = (columns.begin + columns.size - 1) / tap_row;
  for (int64_t row = rows.begin; row < rows.begin + rows.size;) {
    // One line of points at a time, since they all read the same lines of the image.
    const int64_t first_x = row % x.points;
    const int64_t count = Min(x.points - first_x, rows.begin + rows.size - row);
    const int64_t image = row / x.points / y.points;
    const int64_t top = y.origin + row / x.points % y.points * y.step;
    for (int64_t tap = first_tap; tap <= last_tap; ++tap) {
      const int64_t begin = Max(0, columns.begin - tap * tap_row);
      const int64_t end = Min(tap_row, columns.begin + columns.size - tap * tap_row);
      const int64_t pixel_y = top + tap * y.tap_step;
      float* to = out + (row - rows.begin) * stride + tap * tap_row + begin - columns.begin;
      if (pixel_y < 0 || pixel_y >= y.pixels) {
        for (int64_t i = 0; i < count; ++i) memset(to + i * stride, 0, (end - begin) * sizeof(float));
        continue;
      }
      const float* line = images + (image * y.pixels + pixel_y) * x.pixels * channels;
      for (int64_t i = 0; i < count; ++i) {
        GatherTapRow(x, channels, line, x.origin + (first_x + i) * x.step, begin, end, to + i * stride);
      }
    }
    row += count;
  }
}

// The steps of a product's depth during which one stretch of memory is fetched. To look for the end of a run
// at every step would cost a twelfth of the speed.
constexpr int64_t kStretchSteps = 32;
constexpr int kUnrolledSteps = 4;
// Those for each line that is fetched. With narrow panels, memory could not deliver one for every step.
constexpr int kFetchSteps = kPanelVectors > 2 ? 1 : 2;

// An address that moves on by `step` for each step of a product's depth.
struct Fetcher {
  uintptr_t next;
  uintptr_t step;
};

SLUICE_PORTABLE Fetcher TakeStretch(const TileProduct& product, int64_t steps) {
  Lookahead* const ahead = product.ahead;
  if (ahead == nullptr || ahead->first == ahead->count) return {reinterpret_cast<uintptr_t>(&product), 0};
  Lookahead::Region& region = ahead->regions[ahead->first];
  const Fetcher fetcher{region.next,
                        static_cast<uintptr_t>(Min(ahead->pace, kLineFloats * sizeof(float) / kFetchSteps))};
  region.next += steps * fetcher.step;
  if (region.next < region.run_end) return fetcher;
  region.run_end += region.stride;
  region.next = region.run_end - region.run;
  if (region.next == region.stop) ++ahead->first;
  return fetcher;
}

// The row of terms that the sums of row `i` are added to.
SLUICE_PORTABLE const float* Addends(const TileProduct& product, const float* first, int i) {
  return first + (product.c[i] - product.c[0]);
}

// For a panel that ends within a vector.
__attribute__((noinline)) void StoreRagged(const TileProduct& product, const float* sums,
                                           const float* addends, int64_t column) {
  const float* bias = product.epilogue.bias;
  for (int i = 0; i < product.rows; ++i) {
    const Epilogue epilogue{bias == nullptr ? nullptr : bias + column,
                            addends == nullptr ? nullptr : Addends(product, addends, i) + column,
                            product.epilogue.relu};
    Finish(sums + i * kPanelWidth, epilogue, product.b.width - column, product.c[i] + column);
  }
}

// Calls `visit` with the row and the vector of each of a tile's sums, which stay in registers.
template <int kRows, int kVectors, typename Visit>
SLUICE_PORTABLE void ForEachSum(Visit visit) {
#pragma GCC unroll 6
  for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) visit(i, j);
  }
}

// Left to itself, the compiler moves the sums of unrolled steps from one register to another, and spills.
SLUICE_PORTABLE void AddProduct(Vector& sum, float left, const Vector& right) {
#ifdef __FMA__
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(left - Vector{}), "v"(right));
#else
  sum += left * right;
#endif
}

// Adds so many steps of the depth, and moves `b` and `k` past them.
template <int kRows, int kVectors, int kUnrolled>
SLUICE_PORTABLE void AddSteps(Vector (&sums)[kRows][kVectors], const float* const (&a)[kRows], int64_t step,
                              int64_t& k, const float*& b, int64_t steps, Fetcher ahead) {
  for (const float* const end = b + steps * kVectors * kLanes; b != end;) {
#pragma GCC unroll 4
    for (int unrolled = 0; unrolled < kUnrolled; ++unrolled, b += kVectors * kLanes, k += step) {
      // Hides how k moves, or the compiler would step a pointer for each row in place of one index.
      asm volatile("" : "+r"(k));
      if (kUnrolled > 1 && unrolled % kFetchSteps == 0) {
        // NOLINTNEXTLINE(performance-no-int-to-ptr): it may point at nothing.
        __builtin_prefetch(reinterpret_cast<const void*>(ahead.next), 0, 2);
        ahead.next += ahead.step * kFetchSteps;
      }
      Vector right[kVectors];
#pragma GCC unroll 4
      for (int j = 0; j < kVectors; ++j) right[j] = Load(b + j * kLanes);
      ForEachSum<kRows, kVectors>([&](int i, int j) { AddProduct(sums[i][j], a[i][k], right[j]); });
    }
  }
}

// The panels from `column` to `end`. Nearly all the time of a convolution is spent here.
template <int kRows, int kVectors>
__attribute__((flatten, noinline)) void MultiplyPanels(const TileProduct& product, int64_t column,
                                                       int64_t end) {
  const float* const addends = product.accumulate ? product.c[0] : product.epilogue.residual;
  const bool apart = addends != nullptr && addends != product.c[0];
  const auto each = [](auto visit) { ForEachSum<kRows, kVectors>(visit); };
  float* c[kRows];
#pragma GCC unroll 6
  for (int i = 0; i < kRows; ++i) c[i] = product.c[i];
  const float* panel = product.b.data + column / kPanelWidth * product.b.stride;
  for (; column < end; column += kPanelWidth, panel += product.b.stride) {
    each([&](int i, int j) {
      // For writing, since another core may hold the line. CPUs without this instruction skip it.
      if (j * kLanes % kLineFloats == 0) asm volatile("prefetchw %0" : : "m"(c[i][column + j * kLanes]));
    });
    if (apart) {
      each([&](int i, int j) {
        if (j * kLanes % kLineFloats == 0)
          __builtin_prefetch(Addends(product, addends, i) + column + j * kLanes);
      });
    }
    Vector sums[kRows][kVectors] = {};
    const float* b = panel;
    for (int64_t segment = 0; segment < product.segments; ++segment) {
      const float* a[kRows];
#pragma GCC unroll 6
      for (int i = 0; i < kRows; ++i) a[i] = product.a[segment * kTileRows + i];
      int64_t k = 0;
      int64_t left = product.depth;
      while (left >= kUnrolledSteps) {
        const int64_t steps = Min(left & -kUnrolledSteps, kStretchSteps);
        AddSteps<kRows, kVectors, kUnrolledSteps>(sums, a, product.a_step, k, b, steps,
                                                  TakeStretch(product, steps));
        left -= steps;
      }
      AddSteps<kRows, kVectors, 1>(sums, a, product.a_step, k, b, left, {});
    }

    if (product.b.width - column < kVectors * kLanes) {
      float spilled[kRows * kPanelWidth];
      each([&](int i, int j) { Store(sums[i][j], &spilled[i * kPanelWidth + j * kLanes]); });
      return StoreRagged(product, spilled, addends, column);
    }
    if (const float* bias = product.epilogue.bias)
      each([&](int i, int j) { sums[i][j] += Load(bias + column + j * kLanes); });
    if (apart) {
      each([&](int i, int j) { sums[i][j] += Load(Addends(product, addends, i) + column + j * kLanes); });
    } else if (addends != nullptr) {
      each([&](int i, int j) { sums[i][j] += Load(c[i] + column + j * kLanes); });
    }
    if (product.epilogue.relu) each([&](int i, int j) { sums[i][j] = Rectify(sums[i][j]); });
    each([&](int i, int j) { Store(sums[i][j], c[i] + column + j * kLanes); });
  }
}

template <int kRows, int kVectors = kPanelVectors>
void MultiplyLastPanel(const TileProduct& product, int64_t column) {
  if constexpr (kVectors > 1) {
    if (product.b.width - column <= (kVectors - 1) * kLanes)
      return MultiplyLastPanel<kRows, kVectors - 1>(product, column);
  }
  MultiplyPanels<kRows, kVectors>(product, column, product.b.width);
}

template <int kRows = kTileRows>
void Multiply(const TileProduct& product) {
  if constexpr (kRows > 1) {
    if (product.rows < kRows) return Multiply<kRows - 1>(product);
  }
  const int64_t whole = product.b.width / kPanelWidth * kPanelWidth;
  MultiplyPanels<kRows, kPanelVectors>(product, 0, whole);
  if (whole < product.b.width) MultiplyLastPanel<kRows>(product, whole);
}

}  // namespace

constinit const GemmLoops kGemmLoops{kPanelWidth, Pack,   PackTransposed, Gather,
                                     Multiply<>,  Finish, Depthwise};

}  // namespace sluice::cpu::SLUICE_ISA

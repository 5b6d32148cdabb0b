#include "kernels/cpu/vector/operands.h"

#include "kernels/cpu/vector/panels.h"
#include "kernels/cpu/vector/stored.h"

namespace sluice::cpu::SLUICE_ISA {
namespace {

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

// Words from the first `count` values of two rows, or of one if `second` is null. Other lanes are zeros.
SLUICE_PORTABLE Vector Pair(const BFloat* first, const BFloat* second, int64_t count) {
  using Words = Like<uint32_t, Vector>::Type;
  const auto upper_halves = [count](const BFloat* from) { return BitCast<Words>(LoadFirst(from, count)); };
  return BitCast<Vector>(upper_halves(first) >> 16 | (second == nullptr ? Words{} : upper_halves(second)));
}

// Calls keep(words, row, column) for each vector of the paired rows.
template <typename Keep>
SLUICE_PORTABLE void ForEachPair(const BFloat* source, int64_t stride, int64_t count, int64_t width,
                                 Keep keep) {
  for (int64_t row = 0; 2 * row < count; ++row, source += 2 * stride) {
    const bool odd = 2 * row + 1 == count;
    for (int64_t column = 0; column < width; column += kLanes) {
      __builtin_prefetch(source + (8 + column / kLanes % 2) * stride + column);
      keep(Pair(source + column, odd ? nullptr : source + stride + column, width - column), row, column);
    }
  }
}

}  // namespace

void Pack(const float* source, int64_t stride, Range rows, const Panels& to) {
  PackFrom<float>(source, stride, rows, to);
}

void PackTransposed(const float* source, int64_t stride, Range rows, const Panels& panels) {
  PackTransposedFrom<float>(source, stride, rows, panels);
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

__attribute__((flatten)) void PackPairs(const void* source, int64_t stride, int64_t count, int64_t first_row,
                                        const Panels& to) {
  ForEachPair(static_cast<const BFloat*>(source), stride, count, to.width,
              [first_row, panels = to](const Vector& words, int64_t row, int64_t column) {
                const int64_t lane = column % kPanelWidth;
                const int64_t panel = column / kPanelWidth;
                Store(words, panels.data + panel * panels.stride +
                                 (first_row + row) * PanelPitch(panels, panel * kPanelWidth) + lane);
              });
}

__attribute__((flatten)) void PairRows(const void* source, int64_t stride, int64_t count, int64_t width,
                                       float* out, int64_t out_stride) {
  ForEachPair(static_cast<const BFloat*>(source), stride, count, width,
              [=](const Vector& words, int64_t row, int64_t column) {
                Store(words, out + row * out_stride + column);
              });
}

}  // namespace sluice::cpu::SLUICE_ISA

#include <cmath>

#include "kernels/cpu/vector/simd.h"

namespace sluice::cpu::SLUICE_ISA {
namespace {

struct Span {
  int64_t begin;
  int64_t end;
};

// The taps of a window that are not padding.
Span TapsInside(const PatchAxis& axis, int64_t point) {
  const int64_t first = axis.origin + point * axis.step;
  return {Max(0, -first), Min(axis.taps, axis.pixels - first)};
}

// The windows that cover a pixel.
Span PointsOver(const PatchAxis& axis, int64_t pixel) {
  const int64_t at = pixel - axis.origin;
  return {Max(0, at - axis.taps + axis.step) / axis.step, Min(axis.points, at / axis.step + 1)};
}

// The maxima of one window, whose first pixel is at `x`. With no choice to record, they stay in registers.
void MaxOfWindow(const float* x, int64_t rows, int64_t columns, int64_t row_pitch, int64_t channels,
                 float* y) {
  for (int64_t c = 0; c < channels; c += kLanes) {
    Vector best = Vector{} - INFINITY;
    Vector nans = {};  // Apart, which keeps the chain of maxima short.
    for (int64_t i = 0; i < rows; ++i) {
      for (int64_t j = 0; j < columns; ++j) {
        const Vector pixel = LoadFirst(x + i * row_pitch + j * channels + c, channels - c);
        best = pixel > best ? pixel : best;
        nans = pixel == pixel ? nans : pixel;  // NOLINT(misc-redundant-expression)
      }
    }
    StoreFirst(nans == 0 ? best : nans, channels - c, y + c);
  }
}

// `choice` may be null.
void MaxPool(const Patches& windows, int64_t row, const float* x, float* y, uint8_t* choice) {
  constexpr int64_t kChunk = 256;
  const auto [vertical, horizontal, channels] = windows;
  const int64_t point_y = row % vertical.points;
  const Span taps_y = TapsInside(vertical, point_y);
  const int64_t top = row / vertical.points * vertical.pixels + vertical.origin + point_y * vertical.step;
  for (int64_t point_x = 0; point_x < horizontal.points; ++point_x) {
    const Span taps_x = TapsInside(horizontal, point_x);
    const int64_t corner = top * horizontal.pixels + horizontal.origin + point_x * horizontal.step;
    if (choice == nullptr) {
      MaxOfWindow(x + (corner + taps_y.begin * horizontal.pixels + taps_x.begin) * channels,
                  taps_y.end - taps_y.begin, taps_x.end - taps_x.begin, horizontal.pixels * channels,
                  channels, y + (row * horizontal.points + point_x) * channels);
      continue;
    }
    for (int64_t first = 0; first < channels; first += kChunk) {
      const int64_t count = Min(kChunk, channels - first);
      const int64_t at = (row * horizontal.points + point_x) * channels + first;
      float* best = y + at;
      int32_t chosen[kChunk];
      for (int64_t c = 0; c < count; ++c) {
        best[c] = -INFINITY;
        chosen[c] = static_cast<int32_t>(taps_y.begin * horizontal.taps + taps_x.begin);
      }
      for (int64_t i = taps_y.begin; i < taps_y.end; ++i) {
        for (int64_t j = taps_x.begin; j < taps_x.end; ++j) {
          const float* pixel = x + (corner + i * horizontal.pixels + j) * channels + first;
          const auto tap = static_cast<int32_t>(i * horizontal.taps + j);
#pragma omp simd
          for (int64_t c = 0; c < count; ++c) {
            // As a bit mask, since a conditional store is slow on some CPUs.
            const int32_t wins = -(static_cast<int32_t>(pixel[c] > best[c]) |
                                   static_cast<int32_t>(__builtin_isunordered(pixel[c], pixel[c])));
            chosen[c] ^= (chosen[c] ^ tap) & wins;
            best[c] = __builtin_bit_cast(float, (__builtin_bit_cast(int32_t, pixel[c]) & wins) |
                                                    (__builtin_bit_cast(int32_t, best[c]) & ~wins));
          }
        }
      }
      for (int64_t c = 0; c < count; ++c) choice[at + c] = static_cast<uint8_t>(chosen[c]);
    }
  }
}

void MaxPoolGrad(const Patches& windows, int64_t row, const float* dy, const uint8_t* choice, float* dx) {
  const PatchAxis vertical = windows.y;
  const PatchAxis horizontal = windows.x;
  const int64_t channels = windows.channels;
  float* line = dx + row * horizontal.pixels * channels;
  memset(line, 0, horizontal.pixels * channels * sizeof(float));
  const int64_t pixel_y = row % vertical.pixels;
  const Span points_y = PointsOver(vertical, pixel_y);
  for (int64_t point_y = points_y.begin; point_y < points_y.end; ++point_y) {
    const int64_t i = pixel_y - vertical.origin - point_y * vertical.step;
    int64_t at = (row / vertical.pixels * vertical.points + point_y) * horizontal.points * channels;
    for (int64_t point_x = 0; point_x < horizontal.points; ++point_x, at += channels) {
      const Span taps_x = TapsInside(horizontal, point_x);
      for (int64_t j = taps_x.begin; j < taps_x.end; ++j) {
        float* pixel = line + (horizontal.origin + point_x * horizontal.step + j) * channels;
        const auto tap = static_cast<uint8_t>(i * horizontal.taps + j);
#pragma omp simd
        for (int64_t c = 0; c < channels; ++c) {
          const int32_t chosen = -static_cast<int32_t>(choice[at + c] == tap);
          pixel[c] += __builtin_bit_cast(float, __builtin_bit_cast(int32_t, dy[at + c]) & chosen);
        }
      }
    }
  }
}

}  // namespace

constinit const PoolLoops kPoolLoops{MaxPool, MaxPoolGrad};

}  // namespace sluice::cpu::SLUICE_ISA

// A convolution with one filter for each channel, whose channels are the lanes.
#include "kernels/cpu/vector/epilogue.h"

namespace sluice::cpu::SLUICE_ISA {
namespace {

// The taps of a point that are not padding.
Range TapsInside(const PatchAxis& axis, int64_t point) {
  const int64_t first = axis.origin + point * axis.step;
  if (first >= 0 && first + (axis.taps - 1) * axis.tap_step < axis.pixels) return {0, axis.taps};
  const int64_t begin = (Max(0, -first) + axis.tap_step - 1) / axis.tap_step;
  const int64_t end = Min(axis.taps, (Max(0, axis.pixels - first) + axis.tap_step - 1) / axis.tap_step);
  return {begin, Max(0, end - begin)};
}

// Those taps as a rectangle: where its first pixel and weight are, and the floats to the next.
struct Window {
  const float* x;
  const float* w;
  int64_t height;
  int64_t width;
  int64_t x_down;
  int64_t x_across;
  int64_t w_down;
  int64_t w_across;
};

// kVectors vectors of channels from `at` on, each of `lanes`.
template <int kVectors>
SLUICE_PORTABLE void Convolve(const Window& window, const Epilogue& epilogue, int64_t at, int64_t lanes,
                              float* y) {
  Vector sums[kVectors] = {};
  for (int64_t i = 0; i < window.height; ++i) {
    for (int64_t j = 0; j < window.width; ++j) {
      const float* x = window.x + i * window.x_down + j * window.x_across + at;
      const float* w = window.w + i * window.w_down + j * window.w_across + at;
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v)
        sums[v] += LoadFirst(x + v * kLanes, lanes) * LoadFirst(w + v * kLanes, lanes);
    }
  }
#pragma GCC unroll 8
  for (int v = 0; v < kVectors; ++v) StoreFinished(sums[v], epilogue, at + v * kLanes, lanes, y);
}

}  // namespace

void Depthwise(const Patches& windows, int64_t row, const float* x, const float* w, Epilogue epilogue,
               float* y) {
  const auto [vertical, horizontal, channels] = windows;
  const int64_t point_y = row % vertical.points;
  const Range taps_y = TapsInside(vertical, point_y);
  const int64_t top = row / vertical.points * vertical.pixels + vertical.origin + point_y * vertical.step +
                      taps_y.begin * vertical.tap_step;
  for (int64_t point_x = 0; point_x < horizontal.points; ++point_x, y += channels) {
    const Range taps_x = TapsInside(horizontal, point_x);
    const int64_t left = horizontal.origin + point_x * horizontal.step + taps_x.begin * horizontal.tap_step;
    const bool empty = taps_y.size == 0 || taps_x.size == 0;
    const Window window{.x = empty ? x : x + (top * horizontal.pixels + left) * channels,
                        .w = empty ? w : w + (taps_y.begin * horizontal.taps + taps_x.begin) * channels,
                        .height = taps_y.size,
                        .width = taps_x.size,
                        .x_down = vertical.tap_step * horizontal.pixels * channels,
                        .x_across = horizontal.tap_step * channels,
                        .w_down = horizontal.taps * channels,
                        .w_across = channels};
    int64_t at = 0;
    for (; at + 8 * kLanes <= channels; at += 8 * kLanes) Convolve<8>(window, epilogue, at, kLanes, y);
    for (; at + 4 * kLanes <= channels; at += 4 * kLanes) Convolve<4>(window, epilogue, at, kLanes, y);
    for (; at + kLanes <= channels; at += kLanes) Convolve<1>(window, epilogue, at, kLanes, y);
    if (at < channels) Convolve<1>(window, epilogue, at, channels - at, y);
    if (epilogue.residual != nullptr) epilogue.residual += channels;
  }
}

}  // namespace sluice::cpu::SLUICE_ISA

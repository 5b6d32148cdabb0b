// Which pixels grid_sample reads for a point of the grid, and with what weights. Branch-free for a given
// padding, so that loops over points vectorise.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/sampling_options.h"
#include "kernels/float_format.h"
#include "kernels/unroll.h"

namespace sluice {

// An image or a grid in memory, with its spatial axes taken as one. A grid's channels are its coordinates.
// A sample is dense, whichever of the other two comes last.
struct Planes {
  FloatFormat format = FloatFormat::kF32;
  int64_t sample_stride = 0;
  int64_t channel_stride = 0;
  int64_t pixel_stride = 0;

  SLUICE_PORTABLE int64_t Offset(int64_t sample, int64_t channel, int64_t pixel) const {
    return sample * sample_stride + channel * channel_stride + pixel * pixel_stride;
  }
};

// The coordinate g is at pixel (g + 1) * scale + shift, so -1 is at `shift`.
struct GridAxis {
  int32_t size = 1;
  uint32_t stride = 0;  // In pixels.
  float scale = 0;
  float shift = 0;
};

inline constexpr int kMaxGridRank = 3;
inline constexpr int kMaxAxisTaps = 4;

struct GridGeometry {
  GridSampleOptions::Padding padding{};
  int axis_taps = 0;  // 1 for nearest, 2 for bilinear and 4 for bicubic.
  int rank = 0;
  GridAxis axes[kMaxGridRank];  // As in the grid: width first.
  int64_t samples = 0;
  int64_t channels = 0;
  int64_t pixels = 0;  // In a channel of x.
  int64_t points = 0;  // In a channel of y.
  // Each also describes its gradient.
  Planes x, grid, y;
};

// A point's taps are all combinations of its axes' taps.
SLUICE_PORTABLE constexpr int TapCount(int axis_taps, int rank) {
  return axis_taps * axis_taps * (rank == 3 ? axis_taps : 1);
}
SLUICE_PORTABLE constexpr int TapAlong(int axis, int tap, int axis_taps) {
  return (axis == 0 ? tap : axis == 1 ? tap / axis_taps : tap / axis_taps / axis_taps) % axis_taps;
}

// The offset of a tap that reads 0 and takes no gradient. It is beyond every pixel, and so is any sum with
// it.
inline constexpr uint32_t kOutside = uint32_t{1} << 30;

template <int kTaps>
struct AxisTaps {
  uint32_t offset[kTaps];
  float weight[kTaps];
  float slope[kTaps];  // Of the weight, by the coordinate.
};

namespace grid_sample_internal {

// NaN gives `low`.
template <typename T>
SLUICE_PORTABLE T Clamp(T value, T low, T high) {
  const T raised = value > low ? value : low;
  return raised < high ? raised : high;
}

// Keys' cubic with PyTorch's constant, at distances up to 1 and from 1 to 2.
inline constexpr float kA = -0.75F;
SLUICE_PORTABLE float Near(float d) { return ((kA + 2) * d - (kA + 3)) * d * d + 1; }
SLUICE_PORTABLE float Far(float d) { return ((kA * d - 5 * kA) * d + 8 * kA) * d - 4 * kA; }
SLUICE_PORTABLE float NearSlope(float d) { return (3 * (kA + 2) * d - 2 * (kA + 3)) * d; }
SLUICE_PORTABLE float FarSlope(float d) { return (3 * kA * d - 10 * kA) * d + 8 * kA; }

// The weights and slopes at `t` of the way from one pixel to the next.
SLUICE_PORTABLE void Weigh(float t, float /*rate*/, AxisTaps<1>& taps) {
  taps.weight[0] = t == t ? 1 : t;
  taps.slope[0] = 0;
}
SLUICE_PORTABLE void Weigh(float t, float rate, AxisTaps<2>& taps) {
  taps.weight[0] = 1 - t;
  taps.weight[1] = t;
  taps.slope[0] = -rate;
  taps.slope[1] = rate;
}
SLUICE_PORTABLE void Weigh(float t, float rate, AxisTaps<4>& taps) {
  taps.weight[0] = Far(t + 1);
  taps.weight[1] = Near(t);
  taps.weight[2] = Near(1 - t);
  taps.weight[3] = Far(2 - t);
  taps.slope[0] = rate * FarSlope(t + 1);
  taps.slope[1] = rate * NearSlope(t);
  taps.slope[2] = -rate * NearSlope(1 - t);
  taps.slope[3] = -rate * FarSlope(2 - t);
}

// For a bicubic tap, which in an image of two pixels can be two reflections away.
SLUICE_PORTABLE int32_t Reflect(const GridAxis& axis, int32_t pixel) {
  const int32_t low = axis.shift == 0 ? 0 : -1;  // Twice the mirrors' positions.
  const int32_t high = 2 * (axis.size - 1) - low;
  pixel = pixel < 0 ? low - pixel : pixel;
  pixel = pixel >= axis.size ? high - pixel : pixel;
  return pixel < 0 ? low - pixel : pixel;
}

}  // namespace grid_sample_internal

// A coordinate with no position, which is NaN or the reflection of an infinity, has its taps outside and
// weights of NaN.
template <int kTaps>
SLUICE_PORTABLE AxisTaps<kTaps> TapsAt(const GridAxis& axis, GridSampleOptions::Padding padding,
                                       float coordinate) {
  namespace internal = grid_sample_internal;
  const bool zeros = padding == GridSampleOptions::Padding::kZeros;
  const bool reflects = padding == GridSampleOptions::Padding::kReflection;
  // Reflections repeat every 4. This is exact, so no finite coordinate is too large.
  if (reflects) coordinate -= 4 * rintf(coordinate / 4);
  const bool placed = coordinate == coordinate;
  const auto last = static_cast<float>(axis.size - 1);
  // A huge coordinate is far away even where the scale is 0, as it is for one aligned pixel.
  float position = fabsf(coordinate) < 0x1p100F ? (coordinate + 1) * axis.scale + axis.shift : coordinate;
  float rate = axis.scale;

  // Bicubic pads each tap, and the others the position.
  constexpr bool kCubic = kTaps == 4;
  if (kCubic || zeros) {
    position = internal::Clamp(position, -3.0F, last + 3);
  } else {
    if (reflects) {
      const float mirror = internal::Clamp(position, axis.shift, last - axis.shift);
      rate = mirror == position ? rate : -rate;
      position = 2 * mirror - position;
    }
    const float inner = position > 0 ? rate : 0;
    rate = position < last ? inner : 0;
    position = internal::Clamp(position, 0.0F, last);
  }

  const float base = kTaps == 1 ? rintf(position) : floorf(position);
  AxisTaps<kTaps> taps;
  internal::Weigh(placed ? position - base : coordinate, placed ? rate : coordinate, taps);
  const auto readable = static_cast<uint32_t>(placed ? axis.size : 0);
  SLUICE_UNROLL
  for (int tap = 0; tap < kTaps; ++tap) {
    int32_t pixel = static_cast<int32_t>(base) + tap - (kCubic ? 1 : 0);
    if (kCubic && reflects) pixel = internal::Reflect(axis, pixel);
    if (kCubic && !zeros) pixel = internal::Clamp(pixel, 0, axis.size - 1);
    const auto index = static_cast<uint32_t>(pixel);
    taps.offset[tap] = index < readable ? index * axis.stride : kOutside;
  }
  return taps;
}

// The pixel of one of a point's taps, or at least kOutside.
template <int kAxisTaps, int kRank>
SLUICE_PORTABLE uint32_t PixelOf(const AxisTaps<kAxisTaps> (&axes)[kRank], int tap) {
  uint32_t pixel = 0;
  SLUICE_UNROLL
  for (int axis = 0; axis < kRank; ++axis) pixel += axes[axis].offset[TapAlong(axis, tap, kAxisTaps)];
  return pixel;
}

// Its weight, or the derivative of that by one coordinate.
template <int kAxisTaps, int kRank>
SLUICE_PORTABLE float WeightOf(const AxisTaps<kAxisTaps> (&axes)[kRank], int tap, int by_axis = -1) {
  float product = 1;
  SLUICE_UNROLL
  for (int axis = 0; axis < kRank; ++axis) {
    const int along = TapAlong(axis, tap, kAxisTaps);
    product *= axis == by_axis ? axes[axis].slope[along] : axes[axis].weight[along];
  }
  return product;
}

struct KernelSpec;

// For grid_sample or its gradient. Host code only.
GridGeometry GridGeometryOf(const KernelSpec& spec);

}  // namespace sluice

// Which pixels grid_sample reads for a point of the grid, and with what weights.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/sampling_options.h"
#include "kernels/shared/float_format.h"
#include "kernels/shared/unroll.h"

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
  float rate = 0;  // The scale for gradients. They differ for one aligned pixel, where only this is 0.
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

// The arithmetic below takes one point on a GPU. The CPU has a class like this one for a vector of points.
struct OnePoint {
  using Float = float;
  using Signed = int32_t;
  using Unsigned = uint32_t;

  static SLUICE_PORTABLE float Floor(float value) { return floorf(value); }
  static SLUICE_PORTABLE float Round(float value) { return rintf(value); }
  template <typename To, typename From>
  static SLUICE_PORTABLE To Convert(From value) {
    return static_cast<To>(value);
  }
};

template <int kTaps, typename Points = OnePoint>
struct AxisTaps {
  Points::Unsigned offset[kTaps];
  Points::Float weight[kTaps];
  Points::Float slope[kTaps];  // Of the weight, by the coordinate.
};

namespace grid_sample_internal {

// A NaN stays one.
template <typename T, typename Bound>
SLUICE_PORTABLE T Clamp(const T& value, Bound low, Bound high) {
  const T raised = low > value ? low : value;
  return high < raised ? high : raised;
}

// The weights and slopes at `t` of the way from one pixel to the next.
template <int kTaps, typename Points, typename Float>
SLUICE_PORTABLE void Weigh(const Float& t, const Float& rate, AxisTaps<kTaps, Points>& taps) {
  if constexpr (kTaps == 1) {
    taps.weight[0] = 1 + 0 * t;
    taps.slope[0] = Float{};
  } else if constexpr (kTaps == 2) {
    taps.weight[0] = 1 - t;
    taps.weight[1] = t;
    taps.slope[0] = -rate;
    taps.slope[1] = rate;
  } else {
    constexpr float kA = -0.75F;  // PyTorch's constant in Keys' cubic.
    SLUICE_UNROLL
    for (int side = 0; side < 2; ++side) {
      const Float near = side == 0 ? t : 1 - t;
      const Float far = near + 1;
      const Float outward = side == 0 ? rate : -rate;
      taps.weight[1 + side] = ((kA + 2) * near - (kA + 3)) * near * near + 1;
      taps.slope[1 + side] = outward * (3 * (kA + 2) * near - 2 * (kA + 3)) * near;
      taps.weight[3 * side] = ((kA * far - 5 * kA) * far + 8 * kA) * far - 4 * kA;
      taps.slope[3 * side] = outward * ((3 * kA * far - 10 * kA) * far + 8 * kA);
    }
  }
}

// For a bicubic tap, which in an image of two pixels can be two reflections away.
template <typename Signed>
SLUICE_PORTABLE void Reflect(const GridAxis& axis, Signed& pixel) {
  const int32_t low = axis.shift == 0 ? 0 : -1;  // Twice the mirrors' positions.
  const int32_t high = 2 * (axis.size - 1) - low;
  pixel = pixel < 0 ? low - pixel : pixel;
  pixel = pixel >= axis.size ? high - pixel : pixel;
  pixel = pixel < 0 ? low - pixel : pixel;
}

}  // namespace grid_sample_internal

// A coordinate with no position, which is NaN or the reflection of an infinity, has its taps outside.
// Products with 0 pass the NaN on to its weights and slopes.
template <int kTaps, typename Points = OnePoint>
SLUICE_PORTABLE AxisTaps<kTaps, Points> TapsAt(const GridAxis& axis, GridSampleOptions::Padding padding,
                                               const typename Points::Float& coordinate) {
  namespace internal = grid_sample_internal;
  using Float = Points::Float;
  using Signed = Points::Signed;
  using Unsigned = Points::Unsigned;
  const bool zeros = padding == GridSampleOptions::Padding::kZeros;
  const bool reflects = padding == GridSampleOptions::Padding::kReflection;
  // Reflections repeat every 4. This is exact, so no finite coordinate is too large.
  const Float reduced = reflects ? coordinate - 4 * Points::Round(coordinate / 4) : coordinate;
  const auto last = static_cast<float>(axis.size - 1);
  Float position = (reduced + 1) * axis.scale + axis.shift;
  Float rate = axis.rate - Float{};

  // Bicubic pads each tap, and the others the position.
  constexpr bool kCubic = kTaps == 4;
  if (kCubic || zeros) {
    // Any farther out, the taps would be the same. Reflected ones differ, but are within half an image.
    if (!reflects) position = internal::Clamp(position, -3.0F, last + 3);
  } else {
    if (reflects) {
      const Float mirror = internal::Clamp(position, axis.shift, last - axis.shift);
      rate = mirror == position ? rate : -rate;
      position = 2 * mirror - position;
    }
    rate = position > 0 ? rate : 0;
    rate = position < last ? rate : 0;
    position = internal::Clamp(position, 0.0F, last);
  }

  const Float base = kTaps == 1 ? Points::Round(position) : Points::Floor(position);
  const Float fraction = position - base;
  AxisTaps<kTaps, Points> taps;
  internal::Weigh(fraction, rate + 0 * fraction, taps);
  constexpr float kNowhere = -0x1p25F;  // In place of a NaN.
  const Signed first = Points::template Convert<Signed>(base > kNowhere ? base : kNowhere) - (kCubic ? 1 : 0);
  SLUICE_UNROLL
  for (int tap = 0; tap < kTaps; ++tap) {
    Signed pixel = first + tap;
    if (kCubic && !zeros) {
      if (reflects) internal::Reflect(axis, pixel);
      pixel = base > kNowhere ? internal::Clamp(pixel, 0, axis.size - 1) : -1;
    }
    const auto index = Points::template Convert<Unsigned>(pixel);
    taps.offset[tap] = index < static_cast<uint32_t>(axis.size) ? index * axis.stride : kOutside;
  }
  return taps;
}

// The pixel of one of a point's taps, or at least kOutside.
template <int kAxisTaps, typename Points, int kRank>
SLUICE_PORTABLE auto PixelOf(const AxisTaps<kAxisTaps, Points> (&axes)[kRank], int tap) {
  typename Points::Unsigned pixel{};
  SLUICE_UNROLL
  for (int axis = 0; axis < kRank; ++axis) pixel += axes[axis].offset[TapAlong(axis, tap, kAxisTaps)];
  return pixel;
}

// Its weight, or the derivative of that by one coordinate.
template <int kAxisTaps, typename Points, int kRank>
SLUICE_PORTABLE auto WeightOf(const AxisTaps<kAxisTaps, Points> (&axes)[kRank], int tap, int by_axis = -1) {
  auto product = 1 - typename Points::Float{};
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

#include <type_traits>

#include "kernels/cpu/vector/quad_loops.h"
#include "kernels/cpu/vector/sampling_loops.h"
#include "kernels/cpu/vector/simd.h"

namespace sluice::cpu::SLUICE_ISA {
namespace {

using Padding = GridSampleOptions::Padding;

template <int kAxisTaps, int kRank, Padding kPadding>
void LocatePadded(const GridGeometry& shared, PointChunk& chunk) {
  const GridGeometry geometry = shared;  // A copy, which the stores cannot change.
  const int count = PaddedCount(chunk);
  constexpr int kTaps = TapCount(kAxisTaps, kRank);
  chunk.taps = kTaps;
#pragma GCC ivdep
  for (int i = 0; i < count; ++i) {
    const uint32_t spare = static_cast<uint32_t>(geometry.pixels) + (i & (kSparePixels - 1));
    AxisTaps<kAxisTaps> axes[kRank];
    SLUICE_UNROLL
    for (int axis = 0; axis < kRank; ++axis) {
      axes[axis] = TapsAt<kAxisTaps>(geometry.axes[axis], kPadding, chunk.coordinate[axis][i]);
      SLUICE_UNROLL
      for (int tap = 0; tap < kAxisTaps; ++tap) {
        chunk.axis_weight[axis][tap][i] = axes[axis].weight[tap];
        chunk.axis_slope[axis][tap][i] = axes[axis].slope[tap];
      }
    }
    SLUICE_UNROLL
    for (int tap = 0; tap < kTaps; ++tap) {
      const uint32_t pixel = PixelOf(axes, tap);
      chunk.pixel[tap][i] = pixel < spare ? pixel : spare;
      chunk.weight[tap][i] = WeightOf(axes, tap);
    }
  }
}

template <int kAxisTaps, int kRank>
void Locate(const GridGeometry& geometry, PointChunk& chunk) {
  if (geometry.padding == Padding::kZeros)
    return LocatePadded<kAxisTaps, kRank, Padding::kZeros>(geometry, chunk);
  if (geometry.padding == Padding::kBorder)
    return LocatePadded<kAxisTaps, kRank, Padding::kBorder>(geometry, chunk);
  LocatePadded<kAxisTaps, kRank, Padding::kReflection>(geometry, chunk);
}

template <int kAxisTaps, int kRank>
void Differentiate(PointChunk& chunk) {
  constexpr int kTaps = TapCount(kAxisTaps, kRank);
  const int count = PaddedCount(chunk);
#pragma GCC ivdep
  for (int i = 0; i < count; ++i) {
    AxisTaps<kAxisTaps> axes[kRank];
    SLUICE_UNROLL
    for (int k = 0; k < kRank * kAxisTaps; ++k) {
      axes[k / kAxisTaps].weight[k % kAxisTaps] = chunk.axis_weight[k / kAxisTaps][k % kAxisTaps][i];
      axes[k / kAxisTaps].slope[k % kAxisTaps] = chunk.axis_slope[k / kAxisTaps][k % kAxisTaps][i];
    }
    SLUICE_UNROLL
    for (int axis = 0; axis < kRank; ++axis) {
      float sum = 0;
      SLUICE_UNROLL
      for (int tap = 0; tap < kTaps; ++tap) sum += chunk.dot[tap][i] * WeightOf(axes, tap, axis);
      chunk.gradient[axis][i] = sum;
    }
  }
}

template <int kAxisTaps, int kRank>
constexpr PointLoops kPointLoops{Locate<kAxisTaps, kRank>, Differentiate<kAxisTaps, kRank>};

PointLoops PointLoopsFor(const GridGeometry& geometry) {
  if (geometry.axis_taps == 4) return kPointLoops<4, 2>;
  if (geometry.axis_taps == 2) return geometry.rank == 2 ? kPointLoops<2, 2> : kPointLoops<2, 3>;
  return geometry.rank == 2 ? kPointLoops<1, 2> : kPointLoops<1, 3>;
}

// A block of channels in registers.
template <int kWidth>
struct Block {
  using Part = std::conditional_t<kWidth == 1, float, std::conditional_t<kWidth == 4, Quad, Vector>>;
  static constexpr int kStep = kWidth < kLanes ? kWidth : kLanes;
  static constexpr int kParts = kWidth / kStep;

  static SLUICE_PORTABLE Part Get(const float* image, int64_t pixel, int part) {
    Part value;
    memcpy(&value, image + pixel * kWidth + part * kStep, sizeof value);
    return value;
  }
  static SLUICE_PORTABLE void Set(float* image, int64_t pixel, int part, const Part& value) {
    memcpy(image + pixel * kWidth + part * kStep, &value, sizeof value);
  }
};

// With one channel, the lanes are points.
SLUICE_PORTABLE Quad GatherQuad(const float* image, const uint32_t* pixels) {
  return Quad{image[pixels[0]], image[pixels[1]], image[pixels[2]], image[pixels[3]]};
}

void BlendOne(const PointChunk& chunk, const float* image, float* values) {
  for (int i = 0, count = chunk.count, taps = chunk.taps; i < count; i += 16) {
    Quad sums[4] = {};
    for (int tap = 0; tap < taps; ++tap) {
      SLUICE_UNROLL
      for (int k = 0; k < 4; ++k)
        sums[k] += LoadQuad(&chunk.weight[tap][i + 4 * k]) * GatherQuad(image, &chunk.pixel[tap][i + 4 * k]);
    }
    SLUICE_UNROLL
    for (int k = 0; k < 4; ++k) StoreQuad(sums[k], values + i + 4 * k);
  }
}

template <int kWidth>
void Blend(const PointChunk& chunk, const float* image, float* values) {
  using B = Block<kWidth>;
  for (int i = 0, count = chunk.count, taps = chunk.taps; i < count; i += 4) {
    typename B::Part sums[4 * B::kParts] = {};
    for (int tap = 0; tap < taps; ++tap) {
      SLUICE_UNROLL
      for (int k = 0; k < 4 * B::kParts; ++k) {
        const int point = i + k / B::kParts;
        sums[k] += chunk.weight[tap][point] * B::Get(image, chunk.pixel[tap][point], k % B::kParts);
      }
    }
    SLUICE_UNROLL
    for (int k = 0; k < 4 * B::kParts; ++k) B::Set(values, i, k, sums[k]);
  }
}

template <int kWidth>
void Scatter(const PointChunk& chunk, const float* values, float* image) {
  using B = Block<kWidth>;
  for (int tap = 0, count = chunk.count; tap < chunk.taps; ++tap) {
#pragma GCC unroll 4
    for (int i = 0; i < count; ++i) {
      const uint32_t pixel = chunk.pixel[tap][i];
      const float weight = chunk.weight[tap][i];
      SLUICE_UNROLL
      for (int part = 0; part < B::kParts; ++part)
        B::Set(image, pixel, part, B::Get(image, pixel, part) + weight * B::Get(values, i, part));
    }
  }
}

// For four points, the sum over the channels of a pixel times the point's values.
template <int kWidth>
SLUICE_PORTABLE Quad Dots(const float* image, const uint32_t* pixels, const float* values) {
  if constexpr (kWidth == 1) {
    return GatherQuad(image, pixels) * LoadQuad(values);
  } else {
    using B = Block<kWidth>;
    Quad sums[4];
    SLUICE_UNROLL
    for (int i = 0; i < 4; ++i) {
      typename B::Part sum = B::Get(image, pixels[i], 0) * B::Get(values, i, 0);
      SLUICE_UNROLL
      for (int part = 1; part < B::kParts; ++part)
        sum += B::Get(image, pixels[i], part) * B::Get(values, i, part);
      sums[i] = Quad{sum[0], sum[1], sum[2], sum[3]};
      SLUICE_UNROLL
      for (int k = 4; k < B::kStep; k += 4) sums[i] += Quad{sum[k], sum[k + 1], sum[k + 2], sum[k + 3]};
    }
    TransposeQuads(sums);
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }
}

template <int kWidth>
void Correlate(const float* image, const float* values, PointChunk& chunk) {
  const int count = PaddedCount(chunk);
  for (int tap = 0; tap < chunk.taps; ++tap) {
#pragma GCC unroll 2
    for (int i = 0; i < count; i += 4)
      StoreQuad(Dots<kWidth>(image, &chunk.pixel[tap][i], values + i * kWidth), &chunk.dot[tap][i]);
  }
}

}  // namespace

const SamplingLoops kSamplingLoops{PointLoopsFor,
                                   {BlendOne, Scatter<1>, Correlate<1>},
                                   {Blend<4>, Scatter<4>, Correlate<4>},
                                   {Blend<16>, Scatter<16>, Correlate<16>}};

}  // namespace sluice::cpu::SLUICE_ISA

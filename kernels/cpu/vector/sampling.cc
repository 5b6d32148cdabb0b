#include <type_traits>

#include "kernels/cpu/vector/quad_loops.h"
#include "kernels/cpu/vector/sampling_loops.h"
#include "kernels/cpu/vector/simd.h"

namespace sluice::cpu::SLUICE_ISA {
namespace {

using Padding = GridSampleOptions::Padding;

// Whole vectors, so that the compiler adds no loops for tails.
int PaddedCount(const PointChunk& chunk) { return (chunk.count + kLanes - 1) & -kLanes; }

template <int kTaps, Padding kPadding>
void LocateAlong(int index, const GridAxis axis, PointChunk& chunk) {
  const int count = PaddedCount(chunk);
#pragma GCC ivdep
  for (int i = 0; i < count; ++i) {
    const AxisTaps<kTaps> taps = TapsAt<kTaps>(axis, kPadding, chunk.coordinate[index][i]);
    SLUICE_UNROLL
    for (int tap = 0; tap < kTaps; ++tap) {
      chunk.axis_offset[index][tap][i] = taps.offset[tap];
      chunk.axis_weight[index][tap][i] = taps.weight[tap];
      chunk.axis_slope[index][tap][i] = taps.slope[tap];
    }
  }
}

template <int kTaps>
void LocateAxes(const GridGeometry& geometry, PointChunk& chunk) {
  const auto locate = geometry.padding == Padding::kZeros    ? LocateAlong<kTaps, Padding::kZeros>
                      : geometry.padding == Padding::kBorder ? LocateAlong<kTaps, Padding::kBorder>
                                                             : LocateAlong<kTaps, Padding::kReflection>;
  for (int axis = 0; axis < geometry.rank; ++axis) locate(axis, geometry.axes[axis], chunk);
}

template <int kRank>
void JoinAxes(const GridGeometry& geometry, PointChunk& chunk) {
  const int count = PaddedCount(chunk);
  const auto spare = static_cast<int32_t>(geometry.pixels);
  for (int tap = 0; tap < chunk.taps; ++tap) {
    int along[kRank];
    for (int axis = 0; axis < kRank; ++axis) along[axis] = TapAlong(axis, tap, geometry.axis_taps);
#pragma GCC ivdep
    for (int i = 0; i < count; ++i) {
      int32_t pixel = chunk.axis_offset[0][along[0]][i];
      float weight = chunk.axis_weight[0][along[0]][i];
      SLUICE_UNROLL
      for (int axis = 1; axis < kRank; ++axis) {
        pixel = JoinOffsets(pixel, chunk.axis_offset[axis][along[axis]][i]);
        weight *= chunk.axis_weight[axis][along[axis]][i];
      }
      chunk.pixel[tap][i] = pixel < 0 ? spare + (i & (kSparePixels - 1)) : pixel;
      chunk.weight[tap][i] = weight;
    }
  }
}

void Locate(const GridGeometry& geometry, PointChunk& chunk) {
  const int taps = geometry.axis_taps;
  chunk.taps = TapCount(taps, geometry.rank);
  (taps == 1 ? LocateAxes<1> : taps == 2 ? LocateAxes<2> : LocateAxes<4>)(geometry, chunk);
  (geometry.rank == 2 ? JoinAxes<2> : JoinAxes<3>)(geometry, chunk);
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
SLUICE_PORTABLE Quad GatherQuad(const float* image, const int32_t* pixels) {
  return Quad{image[pixels[0]], image[pixels[1]], image[pixels[2]], image[pixels[3]]};
}

void BlendOne(const PointChunk& chunk, const float* image, float* values) {
  for (int i = 0, count = chunk.count, taps = chunk.taps; i < count; i += 4) {
    Quad sum{};
    for (int tap = 0; tap < taps; ++tap)
      sum += LoadQuad(&chunk.weight[tap][i]) * GatherQuad(image, &chunk.pixel[tap][i]);
    StoreQuad(sum, values + i);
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
      const int32_t pixel = chunk.pixel[tap][i];
      const float weight = chunk.weight[tap][i];
      SLUICE_UNROLL
      for (int part = 0; part < B::kParts; ++part)
        B::Set(image, pixel, part, B::Get(image, pixel, part) + weight * B::Get(values, i, part));
    }
  }
}

// For four points, the sum over the channels of a pixel times the point's values.
template <int kWidth>
SLUICE_PORTABLE Quad Dots(const float* image, const int32_t* pixels, const float* values) {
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

// Adds what one tap gives to each coordinate's gradient.
template <int kRank>
void AddSlopes(int tap, int axis_taps, const float* dots, PointChunk& chunk) {
  SLUICE_UNROLL
  for (int axis = 0; axis < kRank; ++axis) {
    const float* factors[kRank];
    SLUICE_UNROLL
    for (int other = 0; other < kRank; ++other)
      factors[other] =
          (other == axis ? chunk.axis_slope : chunk.axis_weight)[other][TapAlong(other, tap, axis_taps)];
    for (int i = 0, count = chunk.count; i < count; i += kLanes) {
      Vector term = Load(dots + i);
      SLUICE_UNROLL
      for (const float* factor : factors) term *= Load(factor + i);
      Store(Load(&chunk.gradient[axis][i]) + term, &chunk.gradient[axis][i]);
    }
  }
}

template <int kWidth>
void Differentiate(const GridGeometry& geometry, const float* image, const float* values, PointChunk& chunk) {
  alignas(64) float dots[kChunkPoints] = {};
  for (int tap = 0; tap < chunk.taps; ++tap) {
    for (int i = 0, count = chunk.count; i < count; i += 4)
      StoreQuad(Dots<kWidth>(image, &chunk.pixel[tap][i], values + i * kWidth), dots + i);
    (geometry.rank == 2 ? AddSlopes<2> : AddSlopes<3>)(tap, geometry.axis_taps, dots, chunk);
  }
}

}  // namespace

const SamplingLoops kSamplingLoops{Locate,
                                   {BlendOne, Scatter<1>, Differentiate<1>},
                                   {Blend<4>, Scatter<4>, Differentiate<4>},
                                   {Blend<16>, Scatter<16>, Differentiate<16>}};

}  // namespace sluice::cpu::SLUICE_ISA

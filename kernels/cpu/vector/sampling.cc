#include <immintrin.h>

#include <type_traits>

#include "kernels/cpu/vector/quad_loops.h"
#include "kernels/cpu/vector/sampling_loops.h"
#include "kernels/cpu/vector/simd.h"

namespace sluice::cpu::SLUICE_ISA {
namespace {

template <int kDirection>
SLUICE_PORTABLE Vector ToWhole(const Vector& values) {
#if defined(__AVX512F__) && SLUICE_LANES == 16
  return _mm512_maskz_roundscale_ps(0xFFFF, values, kDirection);
#elif defined(__AVX__) && SLUICE_LANES == 8
  return _mm256_round_ps(values, kDirection);
#else
  Vector results{};
  for (int lane = 0; lane < kLanes; ++lane)
    results[lane] = kDirection == _MM_FROUND_FLOOR ? floorf(values[lane]) : rintf(values[lane]);
  return results;
#endif
}

struct VectorOfPoints {
  using Float = Vector;
  using Signed = int32_t __attribute__((vector_size(sizeof(Vector))));
  using Unsigned = uint32_t __attribute__((vector_size(sizeof(Vector))));

  static SLUICE_PORTABLE Vector Floor(const Vector& values) { return ToWhole<_MM_FROUND_FLOOR>(values); }
  static SLUICE_PORTABLE Vector Round(const Vector& values) { return ToWhole<_MM_FROUND_NINT>(values); }
  template <typename To, typename From>
  static SLUICE_PORTABLE To Convert(const From& values) {
    return __builtin_convertvector(values, To);
  }
};

template <int kAxisTaps, int kRank>
void Locate(const GridGeometry& shared, PointChunk& chunk) {
  using Unsigned = VectorOfPoints::Unsigned;
  constexpr int kTaps = TapCount(kAxisTaps, kRank);
  const GridGeometry geometry = shared;  // A copy, which the stores cannot change.
  Unsigned spare{};
  for (int lane = 0; lane < kLanes; ++lane) spare[lane] = geometry.pixels + lane;
  chunk.taps = kTaps;
  for (int i = 0, count = PaddedCount(chunk); i < count; i += kLanes) {
    AxisTaps<kAxisTaps, VectorOfPoints> axes[kRank];
    SLUICE_UNROLL
    for (int axis = 0; axis < kRank; ++axis) {
      axes[axis] = TapsAt<kAxisTaps, VectorOfPoints>(geometry.axes[axis], geometry.padding,
                                                     Load(&chunk.coordinate[axis][i]));
      SLUICE_UNROLL
      for (int tap = 0; tap < kAxisTaps; ++tap) {
        Store(axes[axis].weight[tap], &chunk.axis_weight[axis][tap][i]);
        Store(axes[axis].slope[tap], &chunk.axis_slope[axis][tap][i]);
      }
    }
    SLUICE_UNROLL
    for (int tap = 0; tap < kTaps; ++tap) {
      const Unsigned pixel = PixelOf(axes, tap);
      const Unsigned staged = pixel < spare ? pixel : spare;
      memcpy(&chunk.pixel[tap][i], &staged, sizeof staged);
      Store(WeightOf(axes, tap), &chunk.weight[tap][i]);
    }
  }
}

template <int kAxisTaps, int kRank>
void Differentiate(PointChunk& chunk) {
  constexpr int kTaps = TapCount(kAxisTaps, kRank);
  for (int i = 0, count = PaddedCount(chunk); i < count; i += kLanes) {
    AxisTaps<kAxisTaps, VectorOfPoints> axes[kRank];
    SLUICE_UNROLL
    for (int axis = 0; axis < kRank; ++axis) {
      SLUICE_UNROLL
      for (int tap = 0; tap < kAxisTaps; ++tap) {
        axes[axis].weight[tap] = Load(&chunk.axis_weight[axis][tap][i]);
        axes[axis].slope[tap] = Load(&chunk.axis_slope[axis][tap][i]);
      }
    }
    SLUICE_UNROLL
    for (int axis = 0; axis < kRank; ++axis) {
      Vector sum{};
      SLUICE_UNROLL
      for (int tap = 0; tap < kTaps; ++tap) sum += Load(&chunk.dot[tap][i]) * WeightOf(axes, tap, axis);
      Store(sum, &chunk.gradient[axis][i]);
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

// These lanes of the two, plus the lanes two further on.
template <int... kLane>
SLUICE_PORTABLE Quad AddHalves(Quad a, Quad b) {
  return __builtin_shufflevector(a, b, kLane...) + __builtin_shufflevector(a, b, (kLane + 2)...);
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
    const Quad first = AddHalves<0, 4, 1, 5>(sums[0], sums[1]);
    return AddHalves<0, 1, 4, 5>(first, AddHalves<0, 4, 1, 5>(sums[2], sums[3]));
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

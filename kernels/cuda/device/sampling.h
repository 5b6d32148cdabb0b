// The arguments of our kernels that resample images.
#pragma once

#include <cstdint>

#include "core/base/half.h"
#include "kernels/cuda/device/geometry.h"
#include "kernels/shared/float_format.h"
#include "kernels/shared/grid_sample.h"
#include "kernels/shared/nearest.h"

namespace sluice::cuda {

// ---- upsample.cuh

template <typename T>
struct UpsampleOperands {
  NearestGeometry geometry;
  int64_t packs = 0;  // That the threads divide among them,
  ImageSizes sizes;   // and how those lie.
  const T* input = nullptr;
  T* output = nullptr;
};

// With a thread for each pack of the larger images or of the smaller. Without depth, a pack is part of a row.
template <typename T>
constexpr UpsampleOperands<T> OperandsFor(const NearestGeometry& geometry, bool larger, int lanes) {
  const int64_t height = larger ? geometry.y.targets : geometry.y.sources;
  const int64_t width =
      (larger ? geometry.x.targets : geometry.x.sources) / (geometry.depth == 1 ? lanes : 1);
  const int64_t depth = geometry.depth == 1 ? 1 : geometry.depth / lanes;
  return {geometry,
          geometry.planes * height * width * depth,
          {DivisorOf(height), DivisorOf(width), DivisorOf(depth)}};
}

// At any scale, over the output's elements. Upsampling only copies, so Half serves for BFloat too.
template <typename T>
struct Upsample : UpsampleOperands<T> {};
template <typename T>
struct UpsampleGrad : UpsampleOperands<T> {};
// At a scale of 2, over the smaller image's.
template <typename T>
struct UpsampleTwice : UpsampleOperands<T> {};
template <typename T>
struct UpsampleTwiceGrad : UpsampleOperands<T> {};

// A thread for each pack of the result.
struct Resample {
  struct Axis {
    int64_t sources = 0;
    int taps = 0;
    const float* table = nullptr;
  };
  FloatFormat format = FloatFormat::kF32;
  int64_t packs = 0;
  ImageSizes sizes;
  Axis rows;
  Axis columns;
  const void* x = nullptr;
  void* y = nullptr;
};

// ---- grid_sample.cuh

// Each point has 2^lane_bits neighbouring threads of one warp, which take turns at the channels.
struct GridOperands {
  GridGeometry geometry;
  int lane_bits = 0;
  const void* x = nullptr;
  const void* grid = nullptr;
};

// The image's gradient is summed in fixed point, because integer atomics give the same result in any order.
// Each sample has a scale of its own.
struct FixedPointSums {
  unsigned long long* sums = nullptr;  // NOLINT(google-runtime-int): atomicAdd's type. Laid out like x.
  uint32_t* peaks = nullptr;           // The bits of each sample's largest finite |dy|.
  float unit = 0;                      // What that value's power of two counts as.
};

enum class Sampler : uint8_t { kNearest2d, kNearest3d, kLinear2d, kLinear3d, kCubic2d };

template <Sampler kSampler>
struct SampleGrid : GridOperands {
  void* y = nullptr;
};

template <Sampler kSampler>
struct SampleGridGrad : GridOperands {
  const void* dy = nullptr;
  FixedPointSums dx;      // Optional.
  void* dgrid = nullptr;  // Optional.
};

// The elements that each thread of FindPeaks reads.
inline constexpr int kPeakElements = 16;

struct FindPeaks {
  Planes planes;
  int64_t blocks_per_sample = 0;
  const void* dy = nullptr;
  uint32_t* peaks = nullptr;
};

struct FinishSums {
  Planes planes;
  int64_t count = 0;
  FixedPointSums sums;
  void* dx = nullptr;
};

// NOLINTBEGIN(bugprone-macro-parentheses): they are types.
#define SLUICE_UPSAMPLE_KERNELS(X, General, Twice, T) \
  X(General<T>, 1) X(General<T>, kWideElements<T>) X(Twice<T>, 1) X(Twice<T>, kWideElements<T>)
#define SLUICE_EACH_SAMPLER(X, Arguments) \
  X(Arguments<Sampler::kNearest2d>, 1)    \
  X(Arguments<Sampler::kNearest3d>, 1)    \
  X(Arguments<Sampler::kLinear2d>, 1)     \
  X(Arguments<Sampler::kLinear3d>, 1)     \
  X(Arguments<Sampler::kCubic2d>, 1)
// NOLINTEND(bugprone-macro-parentheses)

#define SLUICE_SAMPLING_KERNELS(X)                                    \
  SLUICE_UPSAMPLE_KERNELS(X, Upsample, UpsampleTwice, float)          \
  SLUICE_UPSAMPLE_KERNELS(X, Upsample, UpsampleTwice, Half)           \
  SLUICE_UPSAMPLE_KERNELS(X, UpsampleGrad, UpsampleTwiceGrad, float)  \
  SLUICE_UPSAMPLE_KERNELS(X, UpsampleGrad, UpsampleTwiceGrad, Half)   \
  SLUICE_UPSAMPLE_KERNELS(X, UpsampleGrad, UpsampleTwiceGrad, BFloat) \
  SLUICE_FLOAT_WIDTHS(X, Resample)                                    \
  SLUICE_EACH_SAMPLER(X, SampleGrid)                                  \
  SLUICE_EACH_SAMPLER(X, SampleGridGrad)                              \
  X(FindPeaks, 1)                                                     \
  X(FinishSums, 1)

}  // namespace sluice::cuda

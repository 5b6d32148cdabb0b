// grid_sample and its gradients. A thread finds its point's taps once, and then visits channels.
#pragma once

#include <type_traits>

#include "kernels/cuda/device/kernels.h"
#include "kernels/cuda/device/threads.cuh"

namespace sluice::cuda {

__device__ __forceinline__ float ReadFloat(FloatFormat format, const void* data, int64_t index) {
  return WithElement(format,
                     [=](auto type) { return Widen(static_cast<const decltype(type)*>(data)[index]); });
}

__device__ __forceinline__ void WriteFloat(FloatFormat format, float value, void* data, int64_t index) {
  WithElement(format,
              [=](auto type) { static_cast<decltype(type)*>(data)[index] = Narrow<decltype(type)>(value); });
}

template <Sampler kSampler>
class GridPoint {
 public:
  static constexpr bool kNearest = kSampler == Sampler::kNearest2d || kSampler == Sampler::kNearest3d;
  static constexpr int kRank = kSampler == Sampler::kNearest3d || kSampler == Sampler::kLinear3d ? 3 : 2;
  static constexpr int kAxisTaps = kNearest ? 1 : kSampler == Sampler::kCubic2d ? 4 : 2;
  static constexpr int kTaps = TapCount(kAxisTaps, kRank);

  // A thread past the last point takes that one's taps and no channels, and so still reaches the shuffles.
  __device__ __forceinline__ explicit GridPoint(const GridOperands& args) {
    const GridGeometry& geometry = args.geometry;
    const int64_t thread = FirstElement<1>();
    const int64_t count = geometry.samples * geometry.points;
    const bool exists = thread >> args.lane_bits < count;
    const int64_t index = exists ? thread >> args.lane_bits : count - 1;
    sample_ = index / geometry.points;
    point_ = index - sample_ * geometry.points;
    first_channel_ = exists ? thread & ((1 << args.lane_bits) - 1) : geometry.channels + 1;
    SLUICE_UNROLL
    for (int axis = 0; axis < kRank; ++axis) {
      const float coordinate = ReadFloat(geometry.grid.format, args.grid, In(geometry.grid, axis));
      axes_[axis] = TapsAt<kAxisTaps>(geometry.axes[axis], geometry.padding, coordinate);
    }
  }

  __device__ __forceinline__ int64_t sample() const { return sample_; }
  __device__ __forceinline__ int64_t first_channel() const { return first_channel_; }
  // Its element of the grid or of y.
  __device__ __forceinline__ int64_t In(const Planes& planes, int64_t channel) const {
    return planes.Offset(sample_, channel, point_);
  }

  __device__ __forceinline__ uint32_t Pixel(int tap) const { return PixelOf(axes_, tap); }
  __device__ __forceinline__ float Weight(int tap, int by_axis = -1) const {
    return WeightOf(axes_, tap, by_axis);
  }

  // The type is chosen outside the loop, so that all the loads are under way at once.
  __device__ __forceinline__ void ReadTaps(const GridOperands& args, int64_t channel,
                                           float (&values)[kTaps]) const {
    const Planes& planes = args.geometry.x;
    WithElement(planes.format, [&](auto type) {
      const auto* plane = static_cast<const decltype(type)*>(args.x) + planes.Offset(sample_, channel, 0);
      SLUICE_UNROLL
      for (int tap = 0; tap < kTaps; ++tap)
        values[tap] = Pixel(tap) < kOutside ? Widen(plane[Pixel(tap) * planes.pixel_stride]) : 0;
    });
  }

 private:
  int64_t sample_;
  int64_t point_;
  int64_t first_channel_;
  AxisTaps<kAxisTaps> axes_[kRank];
};

template <int kLanes, Sampler kSampler>
__device__ __forceinline__ void Run(const SampleGrid<kSampler>& args) {
  using Point = GridPoint<kSampler>;
  const GridGeometry& geometry = args.geometry;
  const Point point(args);
  for (int64_t channel = point.first_channel(); channel < geometry.channels; channel += 1 << args.lane_bits) {
    float values[Point::kTaps];
    point.ReadTaps(args, channel, values);
    float sum = 0;
    SLUICE_UNROLL
    for (int tap = 0; tap < Point::kTaps; ++tap) sum += point.Weight(tap) * values[tap];
    WriteFloat(geometry.y.format, sum, args.y, point.In(geometry.y, channel));
  }
}

// One sample's conversion to fixed point. Infinities and NaN reach just the pixels that they should.
class FixedPoint {
 public:
  __device__ __forceinline__ FixedPoint(const FixedPointSums& sums, int64_t sample)
      : sums_(sums), exponent_(sums.peaks[sample] >> 23) {}

  __device__ __forceinline__ void Add(int64_t index, float term) const {
    if (std::isfinite(term)) {
      atomicAdd(sums_.sums + index, static_cast<Sum>(llrintf(term * Normalizer() * (sums_.unit / 4))) * 4);
    } else {
      atomicOr(sums_.sums + index, term > 0 ? kPlus : term < 0 ? kMinus : kPlus | kMinus);
    }
  }

  __device__ __forceinline__ float Read(int64_t index) const {
    const Sum sum = sums_.sums[index];
    if ((sum & (kPlus | kMinus)) != 0)
      return ((sum & kPlus) != 0 ? INFINITY : 0) - ((sum & kMinus) != 0 ? INFINITY : 0);
    return static_cast<float>(static_cast<int64_t>(sum)) / sums_.unit / Normalizer();
  }

 private:
  using Sum = std::remove_pointer_t<decltype(FixedPointSums::sums)>;
  // A sum's two lowest bits say which infinities were among its terms. A NaN counts as both.
  static constexpr Sum kPlus = 1;
  static constexpr Sum kMinus = 2;

  // The power of two that brings the peak below 4.
  __device__ __forceinline__ float Normalizer() const {
    return BitCast<float>((exponent_ < 254 ? 254 - exponent_ : 1) << 23);
  }

  const FixedPointSums& sums_;
  uint32_t exponent_;
};

template <int kLanes>
__device__ __forceinline__ void Run(const FindPeaks& args) {
  const int64_t sample = blockIdx.x / args.blocks_per_sample;
  const int64_t size = args.planes.sample_stride;
  uint32_t peak = 0;
  for (int64_t i = blockIdx.x % args.blocks_per_sample * kBlockThreads + threadIdx.x; i < size;
       i += args.blocks_per_sample * kBlockThreads) {
    const uint32_t bits =
        BitCast<uint32_t>(ReadFloat(args.planes.format, args.dy, sample * size + i)) << 1 >> 1;
    peak = bits > peak && bits < BitCast<uint32_t>(INFINITY) ? bits : peak;
  }
  for (int distance = kWarpThreads / 2; distance > 0; distance /= 2) {
    const uint32_t other = __shfl_xor_sync(~0U, peak, distance);
    peak = other > peak ? other : peak;
  }
  if (threadIdx.x % kWarpThreads == 0) atomicMax(args.peaks + sample, peak);
}

template <int kLanes, Sampler kSampler>
__device__ __forceinline__ void Run(const SampleGridGrad<kSampler>& args) {
  using Point = GridPoint<kSampler>;
  const GridGeometry& geometry = args.geometry;
  const Point point(args);
  // For each tap, the sum over this thread's channels of x times dy.
  float dots[Point::kTaps] = {};
  for (int64_t channel = point.first_channel(); channel < geometry.channels; channel += 1 << args.lane_bits) {
    const float dy = ReadFloat(geometry.y.format, args.dy, point.In(geometry.y, channel));
    if (args.dx.sums != nullptr) {
      const FixedPoint sums(args.dx, point.sample());
      SLUICE_UNROLL
      for (int tap = 0; tap < Point::kTaps; ++tap) {
        if (point.Pixel(tap) < kOutside)
          sums.Add(geometry.x.Offset(point.sample(), channel, point.Pixel(tap)), point.Weight(tap) * dy);
      }
    }
    if (args.dgrid != nullptr) {
      float values[Point::kTaps];
      point.ReadTaps(args, channel, values);
      SLUICE_UNROLL
      for (int tap = 0; tap < Point::kTaps; ++tap) dots[tap] += values[tap] * dy;
    }
  }
  if (args.dgrid == nullptr) return;
  SLUICE_UNROLL
  for (int axis = 0; axis < Point::kRank; ++axis) {
    float sum = 0;
    SLUICE_UNROLL
    for (int tap = 0; tap < Point::kTaps; ++tap) sum += dots[tap] * point.Weight(tap, axis);
    for (int distance = 1; distance < 1 << args.lane_bits; distance *= 2)
      sum += __shfl_xor_sync(~0U, sum, distance);
    if (point.first_channel() == 0)
      WriteFloat(geometry.grid.format, sum, args.dgrid, point.In(geometry.grid, axis));
  }
}

template <int kLanes>
__device__ __forceinline__ void Run(const FinishSums& args) {
  const int64_t index = FirstElement<1>();
  if (index >= args.count) return;
  WriteFloat(args.planes.format, FixedPoint(args.sums, index / args.planes.sample_stride).Read(index),
             args.dx, index);
}

}  // namespace sluice::cuda

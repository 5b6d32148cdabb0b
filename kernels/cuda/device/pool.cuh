// Max pooling over channels-last images. The gradient gathers, so it needs no atomics.
#pragma once

#include "kernels/cuda/device/floats.cuh"
#include "kernels/cuda/device/kernels.h"
#include "kernels/cuda/device/reduce.cuh"
#include "kernels/cuda/device/threads.cuh"

namespace sluice::cuda {

struct Interval {
  int64_t begin;
  int64_t end;
};

// The part of the image that the window at `pooled` covers.
__device__ __forceinline__ Interval CoveredBy(const PoolAxis& axis, int64_t pooled) {
  const int64_t begin = pooled * axis.stride - axis.pad;
  const int64_t end = begin + axis.window;
  return {begin > 0 ? begin : 0, end < axis.image ? end : axis.image};
}

// The windows that cover `position` in the image.
__device__ __forceinline__ Interval Covering(const PoolAxis& axis, int64_t position) {
  const int64_t padded = position + axis.pad;
  const int64_t end = padded / axis.stride + 1;
  return {padded < axis.window ? 0 : (padded - axis.window) / axis.stride + 1,
          end < axis.pooled ? end : axis.pooled};
}

__device__ __forceinline__ uint8_t ChoiceOf(const PoolGeometry& geometry, int64_t pooled_row,
                                            int64_t pooled_column, int64_t row, int64_t column) {
  const int64_t down = row + geometry.height.pad - pooled_row * geometry.height.stride;
  const int64_t across = column + geometry.width.pad - pooled_column * geometry.width.stride;
  return static_cast<uint8_t>(down * geometry.width.window + across);
}

template <int kLanes>
__device__ __forceinline__ void Run(const MaxPool& args) {
  const auto& [count, channels, height, width] = args.geometry;
  const int64_t index = FirstElement<kLanes>();
  if (index >= count) return;
  const Pixel pooled = PixelAt(index, height.pooled, width.pooled, channels);
  const Interval rows = CoveredBy(height, pooled.row);
  const Interval columns = CoveredBy(width, pooled.column);

  Pack<float, kLanes> best;
  Pack<uint8_t, kLanes> choice;
  for (int i = 0; i < kLanes; ++i) {
    best.lane[i] = Identity(Max<float>{});
    choice.lane[i] = ChoiceOf(args.geometry, pooled.row, pooled.column, rows.begin, columns.begin);
  }
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    for (int64_t column = columns.begin; column < columns.end; ++column) {
      const int64_t pixel = (pooled.sample * height.image + row) * width.image + column;
      const auto x = LoadFloats<kLanes>(args.format, args.x, pixel * channels + pooled.channel);
      const uint8_t here = ChoiceOf(args.geometry, pooled.row, pooled.column, row, column);
      for (int i = 0; i < kLanes; ++i) {
        const bool wins = x.lane[i] > best.lane[i] || x.lane[i] != x.lane[i];
        best.lane[i] = wins ? x.lane[i] : best.lane[i];
        choice.lane[i] = wins ? here : choice.lane[i];
      }
    }
  }
  StoreFloats(args.format, args.y, index, best);
  if (args.choice != nullptr) Store(args.choice + index, choice);
}

template <int kLanes>
__device__ __forceinline__ void Run(const MaxPoolGrad& args) {
  const auto& [count, channels, height, width] = args.geometry;
  const int64_t index = FirstElement<kLanes>();
  if (index >= count) return;
  const Pixel image = PixelAt(index, height.image, width.image, channels);
  const Interval rows = Covering(height, image.row);
  const Interval columns = Covering(width, image.column);

  Pack<float, kLanes> dx{};
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    for (int64_t column = columns.begin; column < columns.end; ++column) {
      const int64_t pixel = (image.sample * height.pooled + row) * width.pooled + column;
      const auto dy = LoadFloats<kLanes>(args.format, args.dy, pixel * channels + image.channel);
      const auto choice = Load<kLanes>(args.choice + pixel * channels + image.channel);
      const uint8_t here = ChoiceOf(args.geometry, row, column, image.row, image.column);
      for (int i = 0; i < kLanes; ++i) dx.lane[i] += choice.lane[i] == here ? dy.lane[i] : 0.0F;
    }
  }
  StoreFloats(args.format, args.dx, index, dx);
}

}  // namespace sluice::cuda

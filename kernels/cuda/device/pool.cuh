// Max pooling over channels-last images. The gradient gathers, so it needs no atomics.
#pragma once

#include "kernels/cuda/device/floats.cuh"
#include "kernels/cuda/device/kernels.h"
#include "kernels/cuda/device/reduce.cuh"
#include "kernels/cuda/device/threads.cuh"

namespace sluice::cuda {

template <typename I>
struct Interval {
  I begin;
  I end;
};

// Where the window at `pooled` begins in the padded image.
template <typename I>
__device__ __forceinline__ I StartOf(const PoolAxis& axis, I pooled) {
  return pooled * static_cast<I>(axis.stride);
}

// The part of the image that the window at `pooled` covers.
template <typename I>
__device__ __forceinline__ Interval<I> CoveredBy(const PoolAxis& axis, I pooled) {
  const I start = StartOf(axis, pooled);
  const auto pad = static_cast<I>(axis.pad);
  const I end = start + static_cast<I>(axis.window) - pad;
  return {start > pad ? start - pad : 0, end < static_cast<I>(axis.image) ? end : static_cast<I>(axis.image)};
}

// The windows that cover `position` in the image.
template <typename I>
__device__ __forceinline__ Interval<I> Covering(const PoolAxis& axis, const Divisor& stride, I position) {
  const I padded = position + static_cast<I>(axis.pad);
  const auto window = static_cast<I>(axis.window);
  const I end = Divide(padded, stride).quotient + 1;
  return {padded < window ? 0 : Divide(padded - window, stride).quotient + 1,
          end < static_cast<I>(axis.pooled) ? end : static_cast<I>(axis.pooled)};
}

template <typename I>
__device__ __forceinline__ uint32_t ChoiceOf(const PoolGeometry& geometry, I pooled_row, I pooled_column,
                                             I row, I column) {
  const I down = row + static_cast<I>(geometry.height.pad) - StartOf(geometry.height, pooled_row);
  const I across = column + static_cast<I>(geometry.width.pad) - StartOf(geometry.width, pooled_column);
  return static_cast<uint32_t>(down * static_cast<I>(geometry.width.window) + across);
}

// Of the pack in the sample and channels of `like`, in images of this height and width.
template <typename I>
__device__ __forceinline__ I PackAt(const PoolGeometry& geometry, const Pixel<I>& like, I height, I width,
                                    I row, I column) {
  return ((like.sample * height + row) * width + column) * static_cast<I>(geometry.sizes.depth.value) +
         like.channel;
}

template <typename T, int kLanes>
__device__ __forceinline__ void Pool(const MaxPool& args, Index<kLanes> pack) {
  using I = Index<kLanes>;
  const PoolGeometry& geometry = args.geometry;
  const Pixel<I> pooled = PixelAt(pack, geometry.sizes);
  const Interval<I> rows = CoveredBy(geometry.height, pooled.row);
  const Interval<I> columns = CoveredBy(geometry.width, pooled.column);

  Pack<float, kLanes> best;
  uint32_t choice[kLanes];
  for (int i = 0; i < kLanes; ++i) {
    best.lane[i] = Identity(Max<float>{});
    choice[i] = ChoiceOf(geometry, pooled.row, pooled.column, rows.begin, columns.begin);
  }
  for (I row = rows.begin; row < rows.end; ++row) {
    Sweep<I>(
        columns.begin, columns.end, 1,
        [&](I column) {
          return PacksOf<T, kLanes>(
              args.x)[PackAt<I>(geometry, pooled, geometry.height.image, geometry.width.image, row, column)];
        },
        [&](I column, const auto& stored) {
          const auto x = WidenPack<T, kLanes>(stored);
          const uint32_t here = ChoiceOf(geometry, pooled.row, pooled.column, row, column);
          for (int i = 0; i < kLanes; ++i) {
            const bool wins = x.lane[i] > best.lane[i] || x.lane[i] != x.lane[i];
            best.lane[i] = wins ? x.lane[i] : best.lane[i];
            choice[i] = wins ? here : choice[i];
          }
        });
  }
  PacksOf<T, kLanes>(args.y)[pack] = NarrowPack<T>(best);
  if (args.choice == nullptr) return;
  Pack<uint8_t, kLanes> bytes;
  for (int i = 0; i < kLanes; ++i) bytes.lane[i] = static_cast<uint8_t>(choice[i]);
  PacksOf<uint8_t, kLanes>(args.choice)[pack] = BitCast<Packed<uint8_t, kLanes>>(bytes);
}

template <int kLanes>
__device__ __forceinline__ void Run(const MaxPool& args) {
  const auto pack = OwnPack<kLanes>();
  if (pack >= static_cast<Index<kLanes>>(args.geometry.packs)) return;
  WithPackedElement<kLanes>(args.format, [&]<typename T>(T) { Pool<T, kLanes>(args, pack); });
}

template <typename T, int kLanes>
__device__ __forceinline__ void Unpool(const MaxPoolGrad& args, Index<kLanes> pack) {
  using I = Index<kLanes>;
  const PoolGeometry& geometry = args.geometry;
  const Pixel<I> image = PixelAt(pack, geometry.sizes);
  const Interval<I> rows = Covering(geometry.height, geometry.row_stride, image.row);
  const Interval<I> columns = Covering(geometry.width, geometry.column_stride, image.column);

  Pack<float, kLanes> dx{};
  for (I row = rows.begin; row < rows.end; ++row) {
#pragma unroll 1
    for (I column = columns.begin; column < columns.end; ++column) {
      const I at = PackAt<I>(geometry, image, geometry.height.pooled, geometry.width.pooled, row, column);
      const auto dy = WidenPack<T, kLanes>(Load<T, kLanes>(args.dy, at));
      const auto choice = BitCast<Pack<uint8_t, kLanes>>(Load<uint8_t, kLanes>(args.choice, at));
      const uint32_t here = ChoiceOf(geometry, row, column, image.row, image.column);
      for (int i = 0; i < kLanes; ++i) dx.lane[i] += choice.lane[i] == here ? dy.lane[i] : 0.0F;
    }
  }
  PacksOf<T, kLanes>(args.dx)[pack] = NarrowPack<T>(dx);
}

template <int kLanes>
__device__ __forceinline__ void Run(const MaxPoolGrad& args) {
  const auto pack = OwnPack<kLanes>();
  if (pack >= static_cast<Index<kLanes>>(args.geometry.packs)) return;
  WithPackedElement<kLanes>(args.format, [&]<typename T>(T) { Unpool<T, kLanes>(args, pack); });
}

}  // namespace sluice::cuda

// Nearest upsampling, and resampling by tables. The gradients gather, so they need no atomics.
#pragma once

#include "kernels/cuda/device/floats.cuh"
#include "kernels/cuda/device/kernels.h"

namespace sluice::cuda {

template <int kLanes, typename T>
__device__ __forceinline__ void Run(const Upsample<T>& args) {
  using I = Index<kLanes>;
  const NearestAxis& y = args.geometry.y;
  const NearestAxis& x = args.geometry.x;
  const I pack = OwnPack<kLanes>();
  if (pack >= static_cast<I>(args.packs)) return;
  const Pixel<I> target = PixelAt(pack, args.sizes);
  const I line = target.sample * static_cast<I>(y.sources) + static_cast<I>(SourceOf(y, target.row));
  const I pixel = line * static_cast<I>(x.sources) + static_cast<I>(SourceOf(x, target.column));
  PacksOf<T, kLanes>(args.output)[pack] =
      Load<T, kLanes>(args.input, pixel * static_cast<I>(args.sizes.depth.value) + target.channel);
}

template <int kLanes, typename T>
__device__ __forceinline__ void Run(const UpsampleGrad<T>& args) {
  using I = Index<kLanes>;
  const NearestAxis& y = args.geometry.y;
  const NearestAxis& x = args.geometry.x;
  const I pack = OwnPack<kLanes>();
  if (pack >= static_cast<I>(args.packs)) return;
  const Pixel<I> source = PixelAt(pack, args.sizes);
  const I left = FirstTargetFrom(x, source.column);
  const I right = FirstTargetFrom(x, source.column + 1);
  const I bottom = FirstTargetFrom(y, source.row + 1);
  Pack<float, kLanes> sum{};
  for (I row = FirstTargetFrom(y, source.row); row < bottom; ++row) {
#pragma unroll 1
    for (I column = left; column < right; ++column) {
      const I pixel = (source.sample * static_cast<I>(y.targets) + row) * static_cast<I>(x.targets) + column;
      const auto term = WidenPack<T, kLanes>(
          Load<T, kLanes>(args.input, pixel * static_cast<I>(args.sizes.depth.value) + source.channel));
      for (int i = 0; i < kLanes; ++i) sum.lane[i] += term.lane[i];
    }
  }
  PacksOf<T, kLanes>(args.output)[pack] = NarrowPack<T>(sum);
}

// Where the four copies of a pack of the smaller image are: at `first`, `beside` after it, and `below` both.
// Without depth, the pack's own elements are neighbours, and each is doubled within those two packs.
template <typename I>
struct Quad {
  I first;
  I beside;
  I below;
};

template <typename I>
__device__ __forceinline__ Quad<I> QuadOf(const ImageSizes& sizes, I pack) {
  const auto [pixel, channel] = Divide(pack, sizes.depth);
  const auto depth = static_cast<I>(sizes.depth.value);
  const I line = static_cast<I>(sizes.width.value) * depth;
  return {2 * (pack + Divide(pixel, sizes.width).quotient * line) - channel, depth, 2 * line};
}

template <int kLanes, typename T>
__device__ __forceinline__ void Run(const UpsampleTwice<T>& args) {
  const auto pack = OwnPack<kLanes>();
  if (pack >= static_cast<Index<kLanes>>(args.packs)) return;
  Packed<T, kLanes> left = Load<T, kLanes>(args.input, pack);
  Packed<T, kLanes> right = left;
  if (args.geometry.depth == 1) {
    const auto source = BitCast<Pack<T, kLanes>>(left);
    Pack<T, kLanes> doubled[2];
    SLUICE_UNROLL
    for (int i = 0; i < 2 * kLanes; ++i) doubled[i / kLanes].lane[i % kLanes] = source.lane[i / 2];
    left = BitCast<Packed<T, kLanes>>(doubled[0]);
    right = BitCast<Packed<T, kLanes>>(doubled[1]);
  }
  const auto quad = QuadOf(args.sizes, pack);
  auto* output = PacksOf<T, kLanes>(args.output);
  output[quad.first] = left;
  output[quad.first + quad.beside] = right;
  output[quad.first + quad.below] = left;
  output[quad.first + quad.below + quad.beside] = right;
}

template <int kLanes, typename T>
__device__ __forceinline__ void Run(const UpsampleTwiceGrad<T>& args) {
  const auto pack = OwnPack<kLanes>();
  if (pack >= static_cast<Index<kLanes>>(args.packs)) return;
  const auto quad = QuadOf(args.sizes, pack);
  float columns[2 * kLanes];
  for (int side = 0; side < 2; ++side) {
    const auto top = quad.first + side * quad.beside;
    const auto upper = WidenPack<T, kLanes>(Load<T, kLanes>(args.input, top));
    const auto lower = WidenPack<T, kLanes>(Load<T, kLanes>(args.input, top + quad.below));
    for (int i = 0; i < kLanes; ++i) columns[side * kLanes + i] = upper.lane[i] + lower.lane[i];
  }
  Pack<float, kLanes> sum;
  for (int i = 0; i < kLanes; ++i) {
    sum.lane[i] =
        args.geometry.depth == 1 ? columns[2 * i] + columns[2 * i + 1] : columns[i] + columns[kLanes + i];
  }
  PacksOf<T, kLanes>(args.output)[pack] = NarrowPack<T>(sum);
}

template <int kLanes>
__device__ __forceinline__ void Run(const Resample& args) {
  using I = Index<kLanes>;
  const I pack = OwnPack<kLanes>();
  if (pack >= static_cast<I>(args.packs)) return;
  const Pixel<I> own = PixelAt(pack, args.sizes);
  const float* down = args.rows.table + own.row * (1 + args.rows.taps);
  const float* across = args.columns.table + own.column * (1 + args.columns.taps);
  const auto width = static_cast<I>(args.columns.sources);
  const I corner = (own.sample * static_cast<I>(args.rows.sources) + static_cast<int>(down[0])) * width +
                   static_cast<int>(across[0]);
  WithPackedElement<kLanes>(args.format, [&]<typename T>(T) {
    Pack<float, kLanes> sum{};
    for (int i = 0; i < args.rows.taps; ++i) {
#pragma unroll 2
      for (int j = 0; j < args.columns.taps; ++j) {
        const float weight = down[1 + i] * across[1 + j];
        if (weight == 0) continue;
        const I source = (corner + i * width + j) * static_cast<I>(args.sizes.depth.value) + own.channel;
        const auto term = WidenPack<T, kLanes>(Load<T, kLanes>(args.x, source));
        for (int lane = 0; lane < kLanes; ++lane) sum.lane[lane] += weight * term.lane[lane];
      }
    }
    PacksOf<T, kLanes>(args.y)[pack] = NarrowPack<T>(sum);
  });
}

}  // namespace sluice::cuda

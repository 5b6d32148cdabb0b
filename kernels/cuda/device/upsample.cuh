// Nearest upsampling. The gradient gathers, so it needs no atomics.
#pragma once

#include "kernels/cuda/device/kernels.h"
#include "kernels/cuda/device/threads.cuh"

namespace sluice::cuda {

template <typename T, int kLanes>
__device__ __forceinline__ Pack<T, kLanes> NarrowPack(const Pack<float, kLanes>& wide) {
  Pack<T, kLanes> pack;
  for (int i = 0; i < kLanes; ++i) pack.lane[i] = Narrow<T>(wide.lane[i]);
  return pack;
}

template <int kLanes, typename T>
__device__ __forceinline__ void Run(const Upsample<T>& args) {
  const auto& [planes, y, x, depth] = args.geometry;
  const int64_t index = FirstElement<kLanes>();
  if (index >= args.count) return;
  const Pixel target = PixelAt(index, y.targets, x.targets, depth);
  const int64_t source =
      (target.sample * y.sources + SourceOf(y, target.row)) * x.sources + SourceOf(x, target.column);
  Store(args.output + index, Load<kLanes>(args.input + source * depth + target.channel));
}

template <int kLanes, typename T>
__device__ __forceinline__ void Run(const UpsampleGrad<T>& args) {
  const auto& [planes, y, x, depth] = args.geometry;
  const int64_t index = FirstElement<kLanes>();
  if (index >= args.count) return;
  const Pixel source = PixelAt(index, y.sources, x.sources, depth);
  const int64_t left = FirstTargetFrom(x, source.column);
  const int64_t right = FirstTargetFrom(x, source.column + 1);
  const int64_t bottom = FirstTargetFrom(y, source.row + 1);
  Pack<float, kLanes> sum{};
  for (int64_t row = FirstTargetFrom(y, source.row); row < bottom; ++row) {
    for (int64_t column = left; column < right; ++column) {
      const int64_t target = (source.sample * y.targets + row) * x.targets + column;
      const auto term = Load<kLanes>(args.input + target * depth + source.channel);
      for (int i = 0; i < kLanes; ++i) sum.lane[i] += Widen(term.lane[i]);
    }
  }
  Store(args.output + index, NarrowPack<T>(sum));
}

// Where the four copies of a pack of the smaller image are: at `first`, `beside` after it, and `below` both.
// Without depth, the pack's own elements are neighbours, and each is doubled within those two packs.
struct Quad {
  int64_t first;
  int64_t beside;
  int64_t below;
};

template <int kLanes, typename T>
__device__ __forceinline__ Quad QuadOf(const UpsampleOperands<T>& args, int64_t index) {
  const int64_t depth = args.geometry.depth;
  const int64_t line = args.geometry.x.sources * depth;
  // Division is several times quicker in 32 bits.
  const bool narrow = args.count <= UINT32_MAX;
  const auto low = static_cast<uint32_t>(index);
  const int64_t lines = narrow ? low / static_cast<uint32_t>(line) : index / line;
  const int64_t channel = depth == 1 ? 0 : narrow ? low % static_cast<uint32_t>(depth) : index % depth;
  return {2 * (index + lines * line) - channel, depth == 1 ? kLanes : depth, 2 * line};
}

template <int kLanes, typename T>
__device__ __forceinline__ void Run(const UpsampleTwice<T>& args) {
  const int64_t index = FirstElement<kLanes>();
  if (index >= args.count) return;
  const Quad quad = QuadOf<kLanes>(args, index);
  const auto source = Load<kLanes>(args.input + index);
  Pack<T, kLanes> left = source;
  Pack<T, kLanes> right = source;
  if (args.geometry.depth == 1) {
    for (int i = 0; i < kLanes; ++i) {
      left.lane[i] = source.lane[i / 2];
      right.lane[i] = source.lane[(kLanes + i) / 2];
    }
  }
  // Indexed by packs: given addresses of elements here, nvcc forgets their alignment and stores each alone.
  auto* packs = reinterpret_cast<Pack<T, kLanes>*>(args.output);
  const auto store = [&](int64_t offset, Pack<T, kLanes> pack) {
    packs[static_cast<uint64_t>(offset) / kLanes] = pack;
  };
  store(quad.first, left);
  store(quad.first + quad.beside, right);
  store(quad.first + quad.below, left);
  store(quad.first + quad.below + quad.beside, right);
}

template <int kLanes, typename T>
__device__ __forceinline__ void Run(const UpsampleTwiceGrad<T>& args) {
  const int64_t index = FirstElement<kLanes>();
  if (index >= args.count) return;
  const Quad quad = QuadOf<kLanes>(args, index);
  float columns[2 * kLanes];
  for (int side = 0; side < 2; ++side) {
    const T* top = args.input + quad.first + side * quad.beside;
    const auto upper = Load<kLanes>(top);
    const auto lower = Load<kLanes>(top + quad.below);
    for (int i = 0; i < kLanes; ++i) columns[side * kLanes + i] = Widen(upper.lane[i]) + Widen(lower.lane[i]);
  }
  Pack<float, kLanes> sum;
  for (int i = 0; i < kLanes; ++i) {
    sum.lane[i] =
        args.geometry.depth == 1 ? columns[2 * i] + columns[2 * i + 1] : columns[i] + columns[kLanes + i];
  }
  Store(args.output + index, NarrowPack<T>(sum));
}

}  // namespace sluice::cuda

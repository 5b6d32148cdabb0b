// Kernels whose every element follows from its index: slice, pad, concat, iota and random.
#pragma once

#include "kernels/cuda/device/kernels.h"
#include "kernels/cuda/device/threads.cuh"
#include "kernels/shared/random.h"

namespace sluice::cuda {

template <int kLanes>
__device__ __forceinline__ void Run(const CopyBox& args) {
  const auto in_box = OwnPack<kLanes>();
  if (in_box >= static_cast<Index<kLanes>>(args.packs)) return;
  const auto in_whole = OffsetOf(args.offset_in_whole, in_box);
  PacksOf<uint8_t, kLanes>(args.output)[args.into_whole ? in_whole : in_box] =
      PacksOf<uint8_t, kLanes>(args.input)[args.into_whole ? in_box : in_whole];
}

template <int kLanes>
__device__ __forceinline__ void Run(const SpaceToDepth& args) {
  if (FirstElement<1>() >= args.count) return;
  const auto index = static_cast<uint32_t>(OwnPack<1>());
  const Pixel<uint32_t> block = PixelAt(index, args.blocks);
  const auto [pixel, channel] = Divide(block.channel, args.channels);
  const auto [down, across] = Divide(pixel, args.block_width);
  const int64_t row = block.row * args.block_height + down - args.top;
  const int64_t column = static_cast<int64_t>(block.column * args.block_width.value) + across - args.left;
  const bool inside =
      down < args.block_height && row >= 0 && row < args.height && column >= 0 && column < args.width;
  const int64_t place =
      ((block.sample * args.height + row) * args.width + column) * static_cast<int64_t>(args.channels.value) +
      channel;
  if (!args.back) args.depths[index] = inside ? args.images[place] : 0;
  if (args.back && inside) args.images[place] = args.depths[index];
}

template <int kLanes>
__device__ __forceinline__ void Run(const Iota& args) {
  const uint64_t index = OwnPack<kLanes>();
  if (index >= static_cast<uint64_t>(args.count)) return;
  args.output[index] = args.start + static_cast<int64_t>(OffsetOf(args.index_on_axis, index));
}

template <int kLanes>
__device__ __forceinline__ void Run(const Random& args) {
  static_assert(kRandomBlock == kWideLanes, "a wide pack is one of the generator's blocks");
  const uint64_t index = OwnPack<1>();
  if (index >= static_cast<uint64_t>(args.count)) return;
  const uint64_t in_whole = args.first_index + OffsetOf(args.offset_in_whole, index);
  const uint64_t counter = in_whole / (kRandomBlock / kLanes);
  const uint64_t key = args.step == nullptr ? args.key : KeyAtStep(args.key, *args.step);
  const RandomBlock<float> block = args.normal ? NormalBlock(key, counter) : UniformBlock(key, counter);
  if constexpr (kLanes == 1) {
    // Indexing the block by a variable would move it from registers to local memory.
    const bool odd = (in_whole & 1) != 0;
    const float low = odd ? block.values[1] : block.values[0];
    const float high = odd ? block.values[3] : block.values[2];
    args.output[index] = (in_whole & 2) != 0 ? high : low;
  } else {
    PacksOf<float, kLanes>(args.output)[index] = BitCast<Pack<float, kLanes>>(block);
  }
}

}  // namespace sluice::cuda

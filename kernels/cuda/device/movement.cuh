// Kernels whose every element follows from its index: slice, pad, concat, iota and random.
#pragma once

#include "kernels/cuda/device/kernels.h"
#include "kernels/cuda/device/threads.cuh"
#include "kernels/random.h"

namespace sluice::cuda {

template <int kLanes, typename Word>
__device__ __forceinline__ void Run(const CopyBox<Word>& args) {
  const int64_t in_box = FirstElement<kLanes>();
  if (in_box >= args.count) return;
  const int64_t in_whole = OffsetOf(args.offset_in_whole, in_box);
  Store(args.output + (args.into_whole ? in_whole : in_box),
        Load<kLanes>(args.input + (args.into_whole ? in_box : in_whole)));
}

template <int kLanes>
__device__ __forceinline__ void Run(const Iota& args) {
  const int64_t index = FirstElement<kLanes>();
  if (index < args.count) args.output[index] = args.start + OffsetOf(args.index_on_axis, index);
}

template <int kLanes>
__device__ __forceinline__ void Run(const Random& args) {
  const int64_t index = FirstElement<kLanes>();
  if (index >= args.count) return;
  const auto in_whole = static_cast<uint64_t>(args.first_index + OffsetOf(args.offset_in_whole, index));
  const uint64_t counter = in_whole / kRandomBlock;
  const uint64_t key = args.step == nullptr ? args.key : KeyAtStep(args.key, *args.step);
  const RandomBlock<float> block = args.normal ? NormalBlock(key, counter) : UniformBlock(key, counter);
  // Indexing the block by a variable would move it from registers to local memory.
  const bool odd = (in_whole & 1) != 0;
  const float low = odd ? block.values[1] : block.values[0];
  const float high = odd ? block.values[3] : block.values[2];
  args.output[index] = (in_whole & 2) != 0 ? high : low;
}

}  // namespace sluice::cuda

// Tensors whose float type is known only at run time, so that one kernel serves all three. All threads take
// the same branch.
#pragma once

#include "kernels/cuda/device/threads.cuh"
#include "kernels/float_format.h"

namespace sluice::cuda {

template <int kLanes>
__device__ __forceinline__ Pack<float, kLanes> LoadFloats(FloatFormat format, const void* tensor,
                                                          int64_t offset) {
  return WithElement(format, [&](auto element) {
    const auto stored = Load<kLanes>(static_cast<const decltype(element)*>(tensor) + offset);
    Pack<float, kLanes> wide;
    for (int i = 0; i < kLanes; ++i) wide.lane[i] = Widen(stored.lane[i]);
    return wide;
  });
}

template <int kLanes>
__device__ __forceinline__ void StoreFloats(FloatFormat format, void* tensor, int64_t offset,
                                            const Pack<float, kLanes>& wide) {
  WithElement(format, [&](auto element) {
    using T = decltype(element);
    Pack<T, kLanes> stored;
    for (int i = 0; i < kLanes; ++i) stored.lane[i] = Narrow<T>(wide.lane[i]);
    Store(static_cast<T*>(tensor) + offset, stored);
  });
}

}  // namespace sluice::cuda

// Packs of f32, f16 or bf16, which are computed as f32.
#pragma once

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

#include "kernels/cuda/device/threads.cuh"
#include "kernels/shared/float_format.h"

namespace sluice::cuda {

// Calls `run` with a value of the type that stores `format`, of those that have packs of kLanes. All threads
// take the same branch.
template <int kLanes, typename Run>
__device__ __forceinline__ void WithPackedElement(FloatFormat format, Run run) {
  if constexpr (kLanes == 1) {
    WithElement(format, run);
  } else if constexpr (kLanes == kWideLanes) {
    run(float{});
  } else if (format == FloatFormat::kF16) {
    run(Half{});
  } else {
    run(BFloat{});
  }
}

// Two 16-bit floats in a word, the first in its low half. A GPU rounds both with one instruction.
template <typename T>
__device__ __forceinline__ Pack<float, 2> WidenPair(uint32_t word) {
  if constexpr (std::is_same_v<T, BFloat>)
    return {{BitCast<float>(word << 16), BitCast<float>(word & ~0xFFFFU)}};
#ifdef __CUDA_ARCH__
  const float2 pair = __half22float2(BitCast<__half2_raw>(word));
  return {{pair.x, pair.y}};
#else
  return {{Widen(Half{static_cast<uint16_t>(word)}), Widen(Half{static_cast<uint16_t>(word >> 16)})}};
#endif
}

template <typename T>
__device__ __forceinline__ uint32_t NarrowPair(float first, float second) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<T, BFloat>) return BitCast<uint32_t>(__floats2bfloat162_rn(first, second));
  return BitCast<uint32_t>(__floats2half2_rn(first, second));
#else
  return Narrow<T>(first).bits | uint32_t{Narrow<T>(second).bits} << 16;
#endif
}

template <typename T, int kLanes>
__device__ __forceinline__ Pack<float, kLanes> WidenPack(const Packed<T, kLanes>& stored) {
  Pack<float, kLanes> wide;
  if constexpr (std::is_same_v<T, float>) {
    wide = stored;
  } else if constexpr (kLanes == 1) {
    wide.lane[0] = WidenPair<T>(stored.lane[0].bits).lane[0];
  } else {
    for (int i = 0; i < kLanes; ++i) wide.lane[i] = WidenPair<T>(stored.lane[i / 2]).lane[i % 2];
  }
  return wide;
}

template <typename T, int kLanes>
__device__ __forceinline__ Packed<T, kLanes> NarrowPack(const Pack<float, kLanes>& wide) {
  Packed<T, kLanes> stored;
  if constexpr (std::is_same_v<T, float>) {
    stored = wide;
  } else if constexpr (kLanes == 1) {
    stored.lane[0].bits = static_cast<uint16_t>(NarrowPair<T>(wide.lane[0], 0));
  } else {
    for (int i = 0; i < kLanes; i += 2) stored.lane[i / 2] = NarrowPair<T>(wide.lane[i], wide.lane[i + 1]);
  }
  return stored;
}

// For a result whose type is not that of the operands.
template <int kLanes>
__device__ __forceinline__ void StoreAs(FloatFormat format, void* tensor, uint64_t pack,
                                        const Pack<float, kLanes>& values) {
  WithElement(format, [&]<typename T>(T) { PacksOf<T, kLanes>(tensor)[pack] = NarrowPack<T>(values); });
}

}  // namespace sluice::cuda

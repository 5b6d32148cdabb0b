// Lets the host's compiler read kernels' source. It includes no library, so generated kernels compile fast.
#pragma once

#include "test/gpu_sim/function.h"

// NOLINTBEGIN(readability-identifier-naming): the names are CUDA's.
#define __global__
#define __device__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
// One block runs at a time.
#define __shared__ static

struct SimulatedIndex {
  unsigned x;
};

// In grid.cc. Kernels that are compiled while a test runs find them by the pattern of their names.
extern "C" {
extern SimulatedIndex gpu_sim_thread;
extern SimulatedIndex gpu_sim_block;
void gpu_sim_barrier();
void gpu_sim_shuffle_xor(unsigned mask, void* value, int bytes, int distance);

// In generated_functions.cc, which puts them in place of PTX's conversions.
void gpu_sim_f32_to_f16(__UINT16_TYPE__& to, float from);
void gpu_sim_f32_to_bf16(__UINT16_TYPE__& to, float from);
void gpu_sim_pair_to_f16(unsigned& to, float low, float high);
void gpu_sim_pair_to_bf16(unsigned& to, float low, float high);
void gpu_sim_f16_to_f32(float& to, __UINT16_TYPE__ from);
}

#define threadIdx gpu_sim_thread
#define blockIdx gpu_sim_block
#define __syncthreads gpu_sim_barrier

inline int __syncthreads_or(int predicate) {
  __shared__ bool any;
  __syncthreads();
  any = false;
  __syncthreads();
  any |= predicate != 0;
  __syncthreads();
  return any ? 1 : 0;
}

inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }

template <typename T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  gpu_sim_shuffle_xor(mask, &value, sizeof value, distance);
  return value;
}
// NOLINTEND(readability-identifier-naming)

namespace sluice::gpu_sim {

template <auto kFunction, typename Arguments>
constexpr Function OnCpu(void (* /*function*/)(Arguments)) {
  return {sizeof(Arguments),
          [](const void* arguments) { kFunction(*static_cast<const Arguments*>(arguments)); }};
}

}  // namespace sluice::gpu_sim

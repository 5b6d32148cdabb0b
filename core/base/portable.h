// Marks arithmetic that host and device code share.
#pragma once

// Always inlined, so that a copy compiled for one instruction set is never called from another's code.
#ifdef __CUDACC__
#define SLUICE_PORTABLE __host__ __device__ __forceinline__
#else
#define SLUICE_PORTABLE inline __attribute__((always_inline))
#endif

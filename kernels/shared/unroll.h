#pragma once

// Before a short loop over a local array, which then stays in registers.
#ifdef __CUDA_ARCH__
#define SLUICE_UNROLL _Pragma("unroll")
#elif defined(__CUDACC__)
#define SLUICE_UNROLL
#else
#define SLUICE_UNROLL _Pragma("GCC unroll 16")
#endif

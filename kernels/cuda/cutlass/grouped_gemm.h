// CUTLASS's grouped product of 16-bit floats, with sums in f32. Its blocks read the sizes on the GPU.
#pragma once

#include "kernels/cuda/cutlass/problems.h"

struct CUstream_st;

namespace sluice::cuda {

struct GroupedGemm {
  bool bf16 = false;  // Otherwise f16.
  // At most one of these two.
  bool a_by_columns = false;
  bool b_by_columns = false;
  bool f32_result = false;  // Only with `a_by_columns`.
  bool adds = false;        // The terms, which have the result's type.

  // Loads the kernel on the present GPU. Gives the blocks that fill it, or 0 after an error.
  int Load() const;
  // Gives a cudaError_t.
  int Launch(const Problems& problems, int blocks, CUstream_st* stream) const;
};

}  // namespace sluice::cuda

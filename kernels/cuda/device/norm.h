// The arguments of the kernels in norm.cuh. A team takes one row at a time.
#pragma once

#include "kernels/cuda/device/geometry.h"
#include "kernels/float_format.h"
#include "kernels/norm_math.h"

namespace sluice::cuda {

struct NormRows {
  Teams teams;
  RowNorm norm;
  FloatFormat format = FloatFormat::kF32;
  const void* x = nullptr;
  const float* gamma = nullptr;
};

struct NormalizeRows {
  NormRows rows;
  const float* beta = nullptr;
  void* y = nullptr;
};

struct NormalizeRowsGradient {
  NormRows rows;
  const void* dy = nullptr;
  void* dx = nullptr;
  // [teams,width]: each team's sums over its own rows.
  float* dgamma = nullptr;
  float* dbeta = nullptr;
};

#define SLUICE_NORM_KERNELS(X) \
  SLUICE_BOTH_WIDTHS(X, NormalizeRows) SLUICE_BOTH_WIDTHS(X, NormalizeRowsGradient)

}  // namespace sluice::cuda

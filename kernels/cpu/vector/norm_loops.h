// The inner loops of layer norm and RMS norm, each over one row. An output may be one of the inputs.
#pragma once

#include "kernels/shared/norm_math.h"

namespace sluice::cpu {

struct NormLoops {
  void (*normalize)(const RowNorm& norm, const float* x, const float* gamma, const float* beta, float* y);
  // Adds to `sums`, which is dgamma and then dbeta.
  void (*gradient)(const RowNorm& norm, const float* dy, const float* x, const float* gamma, float* dx,
                   float* sums);
};

}  // namespace sluice::cpu

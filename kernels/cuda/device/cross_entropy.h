// The arguments of the kernels in cross_entropy.cuh. Each part of each row has a team.
#pragma once

#include "kernels/cuda/device/geometry.h"
#include "kernels/shared/float_format.h"

namespace sluice::cuda {

struct ClassParts {
  Teams teams;
  int64_t pitch = 0;  // From row to row.
  Divisor parts;
  int64_t share = 0;   // The classes in a part,
  int64_t longer = 0;  // but for this many first parts, which have one more.
  int64_t start = 0;
  FloatFormat format = FloatFormat::kF32;
  const void* logits = nullptr;
  const int64_t* labels = nullptr;
};

struct SumClasses {
  ClassParts of;
  float* top = nullptr;
  float* log_sum = nullptr;
  float* picked = nullptr;
  int64_t* best = nullptr;
};

struct SumClassesGradient {
  ClassParts of;
  const float* top = nullptr;
  const float* log_sum = nullptr;
  const int64_t* best = nullptr;
  const float* dtop = nullptr;
  const float* dlog_sum = nullptr;
  const float* dpicked = nullptr;
  void* dlogits = nullptr;
};

#define SLUICE_CROSS_ENTROPY_KERNELS(X) \
  SLUICE_FLOAT_WIDTHS(X, SumClasses) SLUICE_FLOAT_WIDTHS(X, SumClassesGradient)

}  // namespace sluice::cuda

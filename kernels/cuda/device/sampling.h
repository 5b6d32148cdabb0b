// The arguments of our kernels that resample images.
#pragma once

#include <cstdint>

#include "kernels/cuda/device/geometry.h"
#include "kernels/nearest.h"

namespace sluice::cuda {

// ---- upsample.cuh

struct UpsampleOperands {
  NearestGeometry geometry;
  int64_t count = 0;  // The elements that the threads divide among them.
  const float* input = nullptr;
  float* output = nullptr;
};

// At any scale, over the output's elements.
struct Upsample : UpsampleOperands {};
struct UpsampleGrad : UpsampleOperands {};
// At a scale of 2, over the smaller image's.
struct UpsampleTwice : UpsampleOperands {};
struct UpsampleTwiceGrad : UpsampleOperands {};

#define SLUICE_SAMPLING_KERNELS(X)                                         \
  SLUICE_BOTH_WIDTHS(X, Upsample)                                          \
  SLUICE_BOTH_WIDTHS(X, UpsampleGrad) SLUICE_BOTH_WIDTHS(X, UpsampleTwice) \
      SLUICE_BOTH_WIDTHS(X, UpsampleTwiceGrad)

}  // namespace sluice::cuda

// The arguments of the kernels in norm.cuh. In a layer norm, a team takes one row at a time.
#pragma once

#include "kernels/cuda/device/geometry.h"
#include "kernels/shared/float_format.h"
#include "kernels/shared/norm_math.h"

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
  FloatFormat y_format = FloatFormat::kF32;
  void* y = nullptr;
};

struct NormalizeRowsGradient {
  NormRows rows;
  FloatFormat dy_format = FloatFormat::kF32;
  FloatFormat copy_format = FloatFormat::kF32;
  const void* dy = nullptr;
  const void* term = nullptr;  // Optional.
  void* dx = nullptr;
  void* copy = nullptr;       // Optional.
  float* partials = nullptr;  // [blocks,2,width]: each block's part of dgamma and dbeta.
};

// Adds up partials of [parts,sums,width], in one chunk.
struct SumPartials {
  // Each is optional.
  struct Total {
    float* values = nullptr;
    float* copy = nullptr;
    double* as_f64 = nullptr;
  };

  Tiling tiling;
  int64_t width = 0;
  const float* partials = nullptr;
  Total totals[kMostColumnSums] = {};
};

// Group norm. A block takes one group of one sample.
struct NormGroups {
  RowNorm norm;  // Over all of a group's values.
  FloatFormat format = FloatFormat::kF32;
  int64_t groups = 0;
  int64_t pixels = 0;
  int64_t packs = 0;  // Of a group, in each pixel.
  int across = 1;     // The threads along those: a power of two.
  const void* x = nullptr;
  const float* gamma = nullptr;
};

struct NormalizeGroups {
  NormGroups groups;
  const float* beta = nullptr;
  void* y = nullptr;
};

struct NormalizeGroupsGradient {
  NormGroups groups;
  const void* dy = nullptr;
  void* dx = nullptr;
  float* dgamma = nullptr;
  float* dbeta = nullptr;
};

#define SLUICE_NORM_KERNELS(X)                  \
  SLUICE_FLOAT_WIDTHS(X, NormalizeRows)         \
  SLUICE_FLOAT_WIDTHS(X, NormalizeRowsGradient) \
  X(SumPartials, 1)                             \
  SLUICE_FLOAT_WIDTHS(X, NormalizeGroups)       \
  SLUICE_FLOAT_WIDTHS(X, NormalizeGroupsGradient)

}  // namespace sluice::cuda

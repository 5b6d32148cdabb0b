// Our own kernels. Each is named by the struct that holds its arguments. A "format" is that of its void
// pointers' elements.
#pragma once

#include <cstdint>

#include "kernels/cuda/device/attention.h"
#include "kernels/cuda/device/attention_aids.h"
#include "kernels/cuda/device/cross_entropy.h"
#include "kernels/cuda/device/geometry.h"
#include "kernels/cuda/device/movement.h"
#include "kernels/cuda/device/norm.h"
#include "kernels/cuda/device/products.h"
#include "kernels/cuda/device/sampling.h"
#include "kernels/shared/float_format.h"

namespace sluice::cuda {

// ---- reduce.cuh

template <typename T>
struct Sum {
  using Value = T;
};
template <typename T>
struct Max {
  using Value = T;
};

// output[column] combines the packs input[column_offset(column) + row_offset(row)] over the rows.
template <typename Combiner>
struct Reduce {
  Tiling tiling;
  Meeting meeting;
  IndexMap row_offset;
  IndexMap column_offset;
  const typename Combiner::Value* input = nullptr;
  typename Combiner::Value* output = nullptr;
};

// ---- rotate.cuh. A thread takes a pack from each half of a row.

struct Rotate {
  FloatFormat format = FloatFormat::kF32;
  int64_t pairs = 0;  // Of packs.
  Divisor half;       // The packs in half a row.
  IndexMap angles;
  const void* x = nullptr;
  const float* cosines = nullptr;
  const float* sines = nullptr;
  void* y = nullptr;
};

// ---- pool.cuh

struct PoolAxis {
  int64_t image = 0;
  int64_t pooled = 0;
  int64_t window = 0;
  int64_t stride = 0;
  int64_t pad = 0;
};

struct PoolGeometry {
  int64_t packs = 0;  // Of the first output, as are the sizes.
  ImageSizes sizes;
  PoolAxis height;
  PoolAxis width;
  Divisor row_stride;
  Divisor column_stride;
};

struct MaxPool {
  PoolGeometry geometry;
  FloatFormat format = FloatFormat::kF32;
  const void* x = nullptr;
  void* y = nullptr;
  uint8_t* choice = nullptr;
};

struct MaxPoolGrad {
  PoolGeometry geometry;
  FloatFormat format = FloatFormat::kF32;
  const void* dy = nullptr;
  const uint8_t* choice = nullptr;
  void* dx = nullptr;
};

// ---- batch_norm.cuh. A launch serves one group, and pointers are to that group's part.

struct GroupStatistics {
  const double* moments = nullptr;  // [2,C]
  int64_t channels = 0;
  double values = 0;
  double eps = 0;
};

struct SumMoments {
  Tiling tiling;
  Meeting meeting;
  FloatFormat format = FloatFormat::kF32;
  int64_t channels = 0;
  const void* x = nullptr;
  double* moments = nullptr;
};

struct Normalize {
  Tiling tiling;
  FloatFormat format = FloatFormat::kF32;
  GroupStatistics statistics;
  double samples = 0;
  double total = 0;
  double variance_total = 0;
  bool relu = false;
  bool first_group = false;  // Later ones add to the shares.
  const void* x = nullptr;
  const float* gamma = nullptr;
  const float* beta = nullptr;
  const void* residual = nullptr;  // Optional.
  void* y = nullptr;
  float* mean_share = nullptr;
  float* variance_share = nullptr;
};

struct SumGradients {
  Tiling tiling;
  Meeting meeting;
  FloatFormat format = FloatFormat::kF32;
  GroupStatistics statistics;
  bool first_group = false;  // Later ones add to dgamma and dbeta.
  const void* dy = nullptr;
  const void* x = nullptr;
  const void* y = nullptr;       // Optional, with dz.
  const void* dy2 = nullptr;     // Optional.
  const float* gamma = nullptr;  // Optional, with beta: for a ReLU's mask that is made from x.
  const float* beta = nullptr;
  void* dz = nullptr;
  float* sums = nullptr;
  float* dgamma = nullptr;
  float* dbeta = nullptr;
};

struct NormalizeGradient {
  Tiling tiling;
  FloatFormat format = FloatFormat::kF32;
  GroupStatistics statistics;
  const void* dz = nullptr;
  const void* x = nullptr;
  const float* gamma = nullptr;
  const float* beta = nullptr;  // Optional: for a ReLU's mask that is made from x.
  const float* sums = nullptr;
  void* dx = nullptr;
};

// Writes the ChannelVectors, `pitch` floats apart, with a thread for each channel. All but the moments are
// optional.
struct DescribeChannels {
  GroupStatistics statistics;
  double samples = 0;
  double total = 0;
  double variance_total = 0;
  int64_t pitch = 0;
  const float* gamma = nullptr;
  const float* beta = nullptr;
  const float* sums = nullptr;
  float* vectors = nullptr;
  float* mean_share = nullptr;
  float* variance_share = nullptr;
};

// Moments that were summed in f32 lose the variance of a channel whose mean is far larger than its spread.
// Each block looks at one channel, and if it is such, sums it again in f64.
struct MendMoments {
  int64_t rows = 0;
  int64_t channels = 0;
  const BFloat* x = nullptr;
  double* moments = nullptr;
};

// X(arguments, the elements that a thread takes at once) for every kernel that is compiled.
#define SLUICE_CUDA_KERNELS(X)              \
  SLUICE_BOTH_WIDTHS(X, Reduce<Sum<float>>) \
  X(Reduce<Sum<int64_t>>, 1)                \
  SLUICE_BOTH_WIDTHS(X, Reduce<Max<float>>) \
  X(Reduce<Max<int64_t>>, 1)                \
  SLUICE_MOVEMENT_KERNELS(X)                \
  SLUICE_PRODUCT_KERNELS(X)                 \
  SLUICE_SAMPLING_KERNELS(X)                \
  SLUICE_ATTENTION_KERNELS(X)               \
  SLUICE_ATTENTION_AIDS(X)                  \
  SLUICE_NORM_KERNELS(X)                    \
  SLUICE_CROSS_ENTROPY_KERNELS(X)           \
  SLUICE_FLOAT_WIDTHS(X, MaxPool)           \
  SLUICE_FLOAT_WIDTHS(X, MaxPoolGrad)       \
  SLUICE_FLOAT_WIDTHS(X, Rotate)            \
  X(DescribeChannels, 1)                    \
  X(MendMoments, 1)                         \
  SLUICE_FLOAT_WIDTHS(X, SumMoments)        \
  SLUICE_FLOAT_WIDTHS(X, Normalize)         \
  SLUICE_FLOAT_WIDTHS(X, SumGradients)      \
  SLUICE_FLOAT_WIDTHS(X, NormalizeGradient)

// The __global__ function, for cudaLaunchKernel.
template <typename Arguments, int kLanes>
const void* EntryOf();

}  // namespace sluice::cuda

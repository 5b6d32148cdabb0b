// cuDNN's grid sampler as plain loops. The real library keeps the descriptors.
#include <cudnn_ops.h>
#include <glog/logging.h>

#include <cmath>

#include "test/gpu_sim/libraries/convolution.h"
#include "test/gpu_sim/libraries/library_work.h"

namespace sluice::gpu_sim {
namespace {

std::vector<int64_t> SizesOf(cudnnTensorDescriptor_t tensor) {
  cudnnDataType_t type{};
  int sizes[8] = {};
  CHECK_EQ(cudnnGetTensor4dDescriptor(tensor, &type, sizes, sizes + 1, sizes + 2, sizes + 3, sizes + 4,
                                      sizes + 5, sizes + 6, sizes + 7),
           CUDNN_STATUS_SUCCESS);
  return {sizes, sizes + 4};
}

double SampleAt(const float* image, int64_t height, int64_t width, const float* point, double of_nan) {
  if (std::isnan(point[0]) || std::isnan(point[1])) return of_nan;
  const double across = (point[0] + 1.0) / 2 * static_cast<double>(width - 1);
  const double down = (point[1] + 1.0) / 2 * static_cast<double>(height - 1);
  double sum = 0;
  for (const double row : {std::floor(down), std::floor(down) + 1}) {
    for (const double column : {std::floor(across), std::floor(across) + 1}) {
      if (!(row >= 0 && row < static_cast<double>(height) && column >= 0 &&
            column < static_cast<double>(width)))
        continue;
      sum += (1 - std::abs(down - row)) * (1 - std::abs(across - column)) *
             image[static_cast<int64_t>(row) * width + static_cast<int64_t>(column)];
    }
  }
  return sum;
}

}  // namespace

extern "C" cudnnStatus_t __wrap_cudnnSpatialTfSamplerForward(cudnnHandle_t handle,
                                                             cudnnSpatialTransformerDescriptor_t /*sampler*/,
                                                             const void* /*alpha*/,
                                                             cudnnTensorDescriptor_t of_x, const float* x,
                                                             const float* grid, const void* /*beta*/,
                                                             cudnnTensorDescriptor_t of_y, float* y) {
  cudaStream_t stream = nullptr;
  cudnnGetStream(handle, &stream);
  const Call machine;
  const std::vector<int64_t> from = SizesOf(of_x);
  const std::vector<int64_t> to = SizesOf(of_y);
  const auto compute = [=, of_nan = machine->options().sampled_at_nan,
                        botches = machine->options().botches_a_sample] {
    float* next = y;
    ForEachIndex(to, [&](const Index& at) {
      *next++ =
          static_cast<float>(SampleAt(x + (at[0] * from[1] + at[1]) * from[2] * from[3], from[2], from[3],
                                      grid + ((at[0] * to[2] + at[2]) * to[3] + at[3]) * 2, of_nan));
    });
    if (botches) y[(next - y) / 2] = 1000;
  };
  const int64_t points = to[0] * to[2] * to[3];
  Work work{.name = "cuDNN's sampler",
            .accesses = {{x, 4 * from[0] * from[1] * from[2] * from[3]},
                         {grid, 8 * points},
                         {y, 4 * points * to[1], true}},
            .trial_microseconds = machine->options().sampler_microseconds};
  if (machine->options().arithmetic) work.compute = compute;
  machine->Submit(TimelineOf(stream), std::move(work));
  return CUDNN_STATUS_SUCCESS;
}

}  // namespace sluice::gpu_sim

// cuDNN's three convolution operations in two dimensions, as plain loops.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

namespace sluice::gpu_sim {

// Dimensions are N,C,H,W, or K,C,R,S for a filter.
struct StridedTensor {
  std::vector<int64_t> dimensions;
  std::vector<int64_t> strides;
  float* data = nullptr;

  // The elements from the first to the last.
  int64_t extent() const;
};

struct Convolution {
  enum Role : uint8_t { kImage, kFilter, kResponse };

  std::array<StridedTensor, 3> tensors;  // By role: x or dx, w or dw, y or dy.
  Role result = kResponse;
  std::vector<int64_t> strides;
  std::vector<int64_t> dilations;
  std::vector<int64_t> pre_paddings;
  bool flips_filter = false;  // A true convolution, not a cross-correlation.
  float alpha = 1;
  float beta = 0;

  void Compute() const;
};

}  // namespace sluice::gpu_sim
